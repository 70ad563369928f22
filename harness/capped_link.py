"""A TCP proxy on loopback that caps the rate of all its connections together. Linux only.

Both directions count against the one cap. The proxy runs in a process of its own, and the kernel
moves the bytes, so it takes little CPU time from the client.
"""

import os
import socket
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from harness.servers import free_ports, run_server

_STEP_NBYTES = 1 << 16  # the size of a pipe
_BURST_SECONDS = 0.002  # how much idle time the link may make up for, since a sleep can overrun


@contextmanager
def capping_proxy(target_port: int, bytes_per_second: float, scratch: Path) -> Iterator[int]:
    """Run a proxy to `target_port` on loopback, and yield its port. Its log goes in `scratch`."""
    [port] = free_ports(1)
    arguments = map(str, (port, target_port, bytes_per_second))
    with run_server([sys.executable, "-m", __name__, *arguments], port, scratch / "proxy.log"):
        yield port


class _Link:
    def __init__(self, bytes_per_second: float) -> None:
        self._bytes_per_second = bytes_per_second
        self._free_at = 0.0
        self._lock = threading.Lock()

    def _wait_for_turn(self, nbytes: int) -> None:
        with self._lock:
            start = max(self._free_at, time.monotonic() - _BURST_SECONDS)
            self._free_at = due = start + nbytes / self._bytes_per_second
        time.sleep(max(0, due - time.monotonic()))

    def _forward(self, source: socket.socket, destination: socket.socket) -> None:
        read_fd, write_fd = os.pipe()
        with suppress(OSError):
            while nbytes := os.splice(source.fileno(), write_fd, _STEP_NBYTES):
                self._wait_for_turn(nbytes)
                while nbytes:
                    nbytes -= os.splice(read_fd, destination.fileno(), nbytes)
        with suppress(OSError):
            destination.shutdown(socket.SHUT_WR)
        os.close(read_fd)
        os.close(write_fd)

    def serve(self, client: socket.socket, target_port: int) -> None:
        with client, socket.create_connection(("127.0.0.1", target_port)) as server:
            for end in (client, server):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            requests = threading.Thread(target=self._forward, args=(client, server))
            requests.start()
            self._forward(server, client)
            requests.join()


def _serve(port: int, target_port: int, link: _Link) -> None:
    listener = socket.create_server(("127.0.0.1", port), backlog=512)
    while True:
        threading.Thread(target=link.serve, args=(listener.accept()[0], target_port)).start()


if __name__ == "__main__":
    _serve(int(sys.argv[1]), int(sys.argv[2]), _Link(float(sys.argv[3])))
