"""Breaks this process's gloo connections, for the backends whose CPU collectives run on gloo.

Nothing public interrupts a blocked collective, and gloo closes its connections only when the last reference to a group
goes, which any cache or traceback can prevent.
"""

import os
import socket
import stat
from contextlib import suppress

_TIMEVAL_BYTES = 16


def break_connections() -> None:
    """The other ranks' collectives then fail at once."""
    for name in os.listdir("/dev/fd"):
        with suppress(OSError):
            if stat.S_ISSOCK(os.fstat(int(name)).st_mode) and not os.get_blocking(int(name)):
                with socket.socket(fileno=os.dup(int(name))) as connection:
                    if _is_gloos(connection):
                        connection.shutdown(socket.SHUT_RDWR)


def _is_gloos(connection: socket.socket) -> bool:
    """Gloo sets equal kernel timeouts on sockets that do not block, where they have no effect. Others do not."""
    receiving, sending = (
        connection.getsockopt(socket.SOL_SOCKET, option, _TIMEVAL_BYTES)
        for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO)
    )
    return (
        any(receiving) and receiving == sending and bool(connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY))
    )
