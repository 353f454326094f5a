"""What every server of ours needs: a port, and to know loopback from the network."""

import ipaddress
import socket

from steadyrl.core.errors import InputError


def listen(host: str, port: int, remedy: str) -> socket.socket:
    address = "127.0.0.1" if host.lower() == "localhost" else host  # whatever the resolver would make of it
    try:
        return socket.create_server((address, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, TypeError) as error:
        why = str(getattr(error, "strerror", None) or error).partition(" (")[0]
        raise InputError(f"Cannot listen on {host}, port {port}: {why}. {remedy}") from None


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def names_loopback(header: str) -> bool:
    """Of a Host header, whatever its port."""
    return is_loopback(header[1:].partition("]")[0] if header.startswith("[") else header.partition(":")[0])
