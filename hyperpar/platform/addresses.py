"""Hosts and ports of this machine."""

import ipaddress
import socket


def is_loopback(host: str) -> bool:
    """Says whether a host can be reached from this machine only.

    It resolves no names, because many machines map their own public name to a loopback address.

    Args:
        host: A name or an IP address.

    Returns:
        `True` for `localhost` and for a loopback address.
    """
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def free_ports(count: int) -> list[int]:
    """Finds ports on which nothing listens now. Another process may take one before the caller does.

    Args:
        count: How many ports are needed.

    Returns:
        Distinct ports of the loopback address.
    """
    # All are open at once, so that the system cannot hand out one port twice.
    servers = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [server.getsockname()[1] for server in servers]
    for server in servers:
        server.close()
    return ports
