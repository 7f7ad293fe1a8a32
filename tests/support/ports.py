"""A port for a server that takes seconds to start, as msrun's scheduler does."""

import os
import socket
from contextlib import suppress

# Linux gives ports from 32768 on to whoever asks for any, so a test that runs alongside could take one of those first.
_PORTS = range(20000, 30000)


def quiet_port():
    """Each process starts its search elsewhere, so that two test runs do not choose the same."""
    for port in _PORTS[os.getpid() % (len(_PORTS) // 2) :]:
        with suppress(OSError), socket.socket() as probe:
            probe.bind(("127.0.0.1", port))
            return port
    raise RuntimeError("no port is free")
