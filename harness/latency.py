"""A TCP proxy on loopback that adds a delay to each round trip. Linux only.

The proxy runs in a process of its own, so it shares no GIL with the client. Requests carry the
whole delay, which lets the kernel move the replies without copying them. A new connection costs one
more round trip, as TCP's handshake does. Slow start and packet loss are not imitated.
"""

import fcntl
import os
import queue
import socket
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from harness.servers import free_ports, run_server

_PIPE_NBYTES = 1 << 20  # the largest pipe that Linux gives an ordinary user by default

_Requests = queue.SimpleQueue[tuple[float, bytes]]
"""Bytes from the client, each with the time to forward them at. Empty bytes end the stream."""


@contextmanager
def delaying_proxy(target_port: int, delay_seconds: float, scratch: Path) -> Iterator[int]:
    """Run a proxy to `target_port` on loopback, and yield its port. Its log goes in `scratch`."""
    [port] = free_ports(1)
    arguments = map(str, (port, target_port, delay_seconds))
    with run_server([sys.executable, "-m", __name__, *arguments], port, scratch / "proxy.log"):
        yield port


def _receive_requests(client: socket.socket, requests: _Requests, delay_seconds: float) -> None:
    connected_at = time.monotonic() + delay_seconds
    with suppress(OSError):
        while data := client.recv(1 << 16):
            requests.put((max(time.monotonic(), connected_at) + delay_seconds, data))
    requests.put((0, b""))


def _send_requests(server: socket.socket, requests: _Requests) -> None:
    with suppress(OSError):
        for due, data in iter(requests.get, (0, b"")):
            time.sleep(max(0, due - time.monotonic()))
            server.sendall(data)
        server.shutdown(socket.SHUT_WR)


def _forward_replies(server: socket.socket, client: socket.socket) -> None:
    read_fd, write_fd = os.pipe()
    with suppress(OSError):  # a smaller pipe is only slower
        fcntl.fcntl(write_fd, fcntl.F_SETPIPE_SZ, _PIPE_NBYTES)
    with suppress(OSError):
        while nbytes := os.splice(server.fileno(), write_fd, _PIPE_NBYTES):
            while nbytes:
                nbytes -= os.splice(read_fd, client.fileno(), nbytes)
    os.close(read_fd)
    os.close(write_fd)


def _serve_connection(client: socket.socket, target_port: int, delay_seconds: float) -> None:
    with client, socket.create_connection(("127.0.0.1", target_port)) as server:
        for end in (client, server):
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        requests = _Requests()
        threads = [
            threading.Thread(target=_receive_requests, args=(client, requests, delay_seconds)),
            threading.Thread(target=_send_requests, args=(server, requests)),
        ]
        for thread in threads:
            thread.start()
        _forward_replies(server, client)
        for end in (client, server):
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)
        for thread in threads:
            thread.join()


def _serve(port: int, target_port: int, delay_seconds: float) -> None:
    listener = socket.create_server(("127.0.0.1", port), backlog=512)
    while True:
        client, _ = listener.accept()
        arguments = (client, target_port, delay_seconds)
        threading.Thread(target=_serve_connection, args=arguments).start()


if __name__ == "__main__":
    _serve(int(sys.argv[1]), int(sys.argv[2]), float(sys.argv[3]))
