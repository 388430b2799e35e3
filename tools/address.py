"""For run.sh: this node's address on the way to another node, and the network card that has it.

python tools/address.py FIRST_NODE
"""

import contextlib
import fcntl
import socket
import struct
import sys

GET_ADDRESS = 0x8915  # Linux's SIOCGIFADDR


def route_to(host: str) -> tuple[str, str]:
    """This node's address and network card. The card is "" if Gloo must choose for itself."""
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((host, 9))  # this only picks a route, and sends nothing
        address = probe.getsockname()[0]
        for _, card in socket.if_nameindex():
            with contextlib.suppress(OSError):  # it has no address
                reply = fcntl.ioctl(probe, GET_ADDRESS, struct.pack("256s", card.encode()))
                if socket.inet_ntoa(reply[20:24]) == address:
                    return address, card
    return address, ""


if __name__ == "__main__":
    try:
        print(*route_to(sys.argv[1]))
    except OSError as error:
        sys.exit(f"error: no route to {sys.argv[1]} ({error}); check its NodeAddr")
