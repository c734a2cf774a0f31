import ipaddress
from contextlib import suppress

import psutil


def addresses_beyond_loopback(processes):
    """Read from the processes' sockets. Nothing is sent."""
    ends = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            ends += [end for socket in process.net_connections("inet") for end in (socket.laddr, socket.raddr) if end]
    assert ends
    addresses = {ipaddress.ip_address(end.ip) for end in ends}
    return {address for address in addresses if not (getattr(address, "ipv4_mapped", None) or address).is_loopback}
