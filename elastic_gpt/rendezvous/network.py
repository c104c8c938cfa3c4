"""Which address a node publishes, and whether its peers can be reached at theirs."""

import errno
import ipaddress
import selectors
import socket
import time
from collections.abc import Iterable
from contextlib import ExitStack, suppress

import psutil

from elastic_gpt.errors import UserError
from elastic_gpt.machine import LOOPBACK
from elastic_gpt.rendezvous.options import Options
from elastic_gpt.rendezvous.records import NodeRecord


class Listener:
    """This node's address, with a port that only shows that the node can be reached there."""

    def __init__(self, options: Options, etcd_host: str) -> None:
        self._pinned = options.local_addr is not None
        try:
            self._listen(resolve(options.local_addr) if options.local_addr else _source(etcd_host))
        except OSError as error:
            raise UserError(
                f"cannot find this node's address ({error.strerror}); set --local-addr to its IP"
            ) from None

    @property
    def may_move(self) -> bool:
        return not self._pinned and _is_loopback(self.address)

    def follow(self, peers: Iterable[NodeRecord]) -> None:
        """A node that reaches etcd over loopback learns its outward address from a remote peer."""
        if not self.may_move:
            return
        for peer in peers:
            if not _is_loopback(peer.address):
                with suppress(OSError):
                    before = self._socket
                    self._listen(_source(peer.address))
                    before.close()
                    return

    def drain(self) -> None:
        """The kernel answers probes by itself, but only until its backlog is full."""
        with suppress(OSError):
            while True:
                self._socket.accept()[0].close()

    def close(self) -> None:
        self._socket.close()

    def _listen(self, address: str) -> None:
        self._socket = serve(address)
        self._socket.setblocking(False)
        self.address = address
        self.port: int = self._socket.getsockname()[1]


class Prober:
    """Remembers which listeners answered, and tries the others again every second."""

    def __init__(self, timeout_s: float) -> None:
        self._timeout_s = timeout_s
        self._tried_at: dict[tuple[str, str], float] = {}
        self._silent: set[str] = set()

    def unreachable(self, peers: list[NodeRecord], afresh: bool) -> tuple[str, ...]:
        now = time.monotonic()

        def is_due(peer: NodeRecord) -> bool:
            tried_at = self._tried_at.get((peer.node, peer.address))
            return tried_at is None or (peer.node in self._silent and now - tried_at > 1)

        if afresh:
            self._tried_at.clear()
            self._silent.clear()
        if due := [peer for peer in peers if is_due(peer)]:
            self._silent -= {peer.node for peer in due}
            self._silent |= _silent(due, self._timeout_s)
            self._tried_at |= {(peer.node, peer.address): now for peer in due}
        return tuple(sorted(peer.node for peer in peers if peer.node in self._silent))


def _silent(peers: list[NodeRecord], timeout_s: float) -> set[str]:
    """The peers whose listeners do not answer. All are tried at once."""
    silent = {peer.node for peer in peers}
    with ExitStack() as stack:
        selector = stack.enter_context(selectors.DefaultSelector())
        for peer in peers:
            with suppress(OSError, OverflowError):
                probe = stack.enter_context(socket.socket(_family(peer.address)))
                probe.setblocking(False)
                if probe.connect_ex((peer.address, peer.probe_port)) in (0, errno.EINPROGRESS):
                    selector.register(probe, selectors.EVENT_WRITE, (peer.node, probe))
        deadline = time.monotonic() + timeout_s
        while selector.get_map() and (ready := selector.select(deadline - time.monotonic())):
            for node, probe in (key.data for key, _ in ready):
                selector.unregister(probe)
                if probe.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR) == 0:
                    silent.remove(node)
    return silent


def free_port(address: str = LOOPBACK) -> int:
    with serve(address) as server:
        return server.getsockname()[1]


def serve_everywhere(address: str) -> socket.socket:
    """A listener on every interface, for the family that `address` is of."""
    return socket.create_server(("", 0), family=_family(address), backlog=1024)


def address_towards(host: str) -> str | None:
    """This machine's address on the route to a host, if the other machines can use it too.

    Many machines resolve their own name to loopback, while their peers resolve it properly.
    """
    address = _source(host)
    return None if _is_loopback(address) and host not in ("localhost", resolve(host)) else address


def interface_of(address: str) -> str | None:
    """The interface whose first address this is, since that is the one that gloo would bind."""
    for name, entries in psutil.net_if_addrs().items():
        addresses = [e.address for e in entries if e.family in (socket.AF_INET, socket.AF_INET6)]
        if addresses[:1] == [address]:
            return name
    return None


def resolve(host: str) -> str:
    """An IP literal, IPv4 if the host has both kinds."""
    found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    return str(min(found, key=lambda entry: entry[0] != socket.AF_INET)[4][0])


def _source(host: str) -> str:
    """This machine's address on the route to a host."""
    address = resolve(host)
    with socket.socket(_family(address), socket.SOCK_DGRAM) as route:
        route.connect((address, 9))  # for datagrams, this picks the route and sends nothing
        return route.getsockname()[0]


def serve(address: str) -> socket.socket:
    try:
        return socket.create_server((address, 0), family=_family(address), backlog=1024)
    except OSError:  # an address that NAT maps to this machine is on none of its interfaces
        return serve_everywhere(address)


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def _family(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address else socket.AF_INET
