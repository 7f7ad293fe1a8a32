"""Breaks this process's gloo connections.

Nothing public interrupts a blocked collective, and gloo closes its connections only when the last reference to a group
goes, which any cache or traceback can prevent. So the sockets are found among the open files, and shut down.
"""

import os
import socket
import stat
from contextlib import suppress

_TIMEVAL_BYTES = 16


def break_connections() -> None:
    """Shuts down every socket of gloo's in this process, so that the other ranks' collectives fail at once."""
    for name in os.listdir("/dev/fd"):
        # A descriptor may have been closed since it was listed, or may be a socket that has no TCP options.
        with suppress(OSError):
            _shut_down_if_gloos(int(name))


def _shut_down_if_gloos(descriptor: int) -> None:
    is_socket = stat.S_ISSOCK(os.fstat(descriptor).st_mode)
    if not is_socket or os.get_blocking(descriptor):
        return
    # Gloo still owns the descriptor and will close it, so this works on a copy.
    with socket.socket(fileno=os.dup(descriptor)) as connection:
        if _has_gloos_options(connection):
            connection.shutdown(socket.SHUT_RDWR)


def _has_gloos_options(connection: socket.socket) -> bool:
    """Gloo sets equal kernel timeouts on sockets that do not block, where they have no effect. Others do not."""
    receive_timeout = connection.getsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, _TIMEVAL_BYTES)
    send_timeout = connection.getsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, _TIMEVAL_BYTES)
    has_equal_timeouts = any(receive_timeout) and receive_timeout == send_timeout
    return has_equal_timeouts and bool(connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY))
