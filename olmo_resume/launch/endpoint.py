"""Where a job's nodes meet, and how each is named and reached. Imports no torch.

This is settled before the slow imports, so that nodes on one host get their parts in the order in
which they were started.
"""

import errno
import hashlib
import ipaddress
import itertools
import os
import socket
from contextlib import suppress
from dataclasses import dataclass

from olmo_resume.errors import UserError
from olmo_resume.launch.left_out import NAME_VARIABLE

_DEVICE_VARIABLES = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")
_BACKLOG = 4096


def is_loopback(host: str) -> bool:
    """By its spelling. A host's own name may lead to loopback there, and to the host elsewhere."""
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


@dataclass(frozen=True)
class Endpoint:
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    def listen(self, port: int = 0, address: str | None = None) -> socket.socket:
        """A socket for the job's nodes. If they meet on loopback, no other host can reach it."""
        if is_loopback(self.host):
            host = address or self.host
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            return socket.create_server((host, port), family=family, backlog=_BACKLOG)
        both = socket.has_dualstack_ipv6()
        family = socket.AF_INET6 if both else socket.AF_INET
        return socket.create_server(
            ("", port), family=family, dualstack_ipv6=both, backlog=_BACKLOG
        )

    def claim(self) -> socket.socket | None:
        """The endpoint's own socket, for the first node to ask on the host that it names."""
        if not is_own_address(self.host):
            return None
        try:
            return self.listen(self.port)
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                return None
            raise UserError(
                f"Cannot listen at --rdzv-endpoint {self}: {error.strerror}. Choose another port."
            ) from None

    def own_address(self) -> str:
        """The one from which this host reaches the endpoint."""
        family, kind, _, _, place = socket.getaddrinfo(self.host, self.port, 0, socket.SOCK_DGRAM)[
            0
        ]
        with socket.socket(family, kind) as probe:
            probe.connect(place)  # It sends nothing.
            address = probe.getsockname()[0]
        return self.host if is_loopback(address) else address


def is_own_address(host: str) -> bool:
    with suppress(socket.gaierror):
        for family, kind, _, _, place in socket.getaddrinfo(host, 0, 0, socket.SOCK_STREAM):
            with suppress(OSError), socket.socket(family, kind) as probe:
                probe.bind(place)
                return True
    return False


def claim_name(endpoint: Endpoint, local_address: str | None) -> tuple[str, socket.socket]:
    """A name that no other node of the job has on this host, for as long as the socket is open.

    It must be the same in the run's next job, so it is made of what sets the node apart. Nodes
    that nothing sets apart are numbered.
    """
    name = os.environ.get("SLURMD_NODENAME") or socket.gethostname()
    if local_address:
        name += f"@{local_address}"
    devices = next(filter(None, map(os.environ.get, _DEVICE_VARIABLES)), None)
    if devices and "SLURMD_NODENAME" not in os.environ:
        name += f":{devices[:100]}"
    name = os.environ.get(NAME_VARIABLE) or name
    holder = socket.socket(socket.AF_UNIX)
    for number in itertools.count(1):
        numbered = name if number == 1 else f"{name}#{number}"
        key = hashlib.sha256(os.fsencode(f"{endpoint} {numbered}")).hexdigest()
        try:
            holder.bind(f"\0olmo-resume-{key}")  # An abstract address, which leaves no file.
            break
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
    return numbered, holder
