"""A TCP proxy on loopback that injects faults between a client and a real server."""

import socket
import threading
from contextlib import suppress


class Link:
    """One proxied connection: a socket to the client and a socket to the server.

    `cut`, `stall` and `answer` are the faults that a hook can cause. Each returns empty bytes, so a
    hook that returns the result forwards nothing.
    """

    def __init__(self, proxy, client):
        self.client = client
        self.server = socket.create_connection(("127.0.0.1", proxy.target_port))
        self.drops_reply = False
        self.received_nbytes = 0
        self._proxy = proxy

    def cut(self):
        """Shut down both sockets."""
        for end in (self.client, self.server):
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)
        return b""

    def stall(self):
        """Set the proxy's `stalled` event, and block this direction until the proxy closes."""
        self._proxy.stalled.set()
        self._proxy.closing.wait()
        return b""

    def answer(self, status, code, headers=""):
        """Reply in the server's place with an S3 error, and end the connection."""
        body = f"<Error><Code>{code}</Code></Error>"
        head = f"HTTP/1.1 {status} No\r\nConnection: close\r\nContent-Length: {len(body)}\r\n"
        self.client.sendall(f"{head}{headers}\r\n{body}".encode())
        # This must follow the reply, because the server's closing disconnects the client too.
        self.server.shutdown(socket.SHUT_WR)
        return b""

    def _forward_requests(self):
        with suppress(OSError):
            while data := self.client.recv(1 << 18):
                self.server.sendall(self._proxy.on_request(self, data))
        self.cut()

    def _forward_replies(self):
        with suppress(OSError):
            while (data := self.server.recv(1 << 18)) and not self.drops_reply:
                self.received_nbytes += len(data)
                self._proxy.received_nbytes += len(data)
                self.client.sendall(self._proxy.on_reply(self, data))
        self.cut()

    def serve(self):
        """Forward data in both directions until either side closes. Blocks."""
        request_thread = threading.Thread(target=self._forward_requests, daemon=True)
        request_thread.start()
        self._forward_replies()
        request_thread.join()
        self.close()

    def close(self):
        self._proxy.links.discard(self)
        self.cut()
        self.client.close()
        self.server.close()


class Proxy:
    """A context manager that listens at `address` and forwards to `target_port` on loopback.

    Assign a `hook(link, data)` to `on_request` or `on_reply`. It is called on the link's threads
    with the bytes of each `recv`, and returns the bytes to forward. `received_nbytes` counts the
    bytes received from the server, here for all connections and on a `Link` for one.
    """

    def __init__(self, target_port):
        self.target_port = target_port
        self.on_request = self.on_reply = lambda link, data: data
        self.received_nbytes = 0
        self.stalled, self.closing = threading.Event(), threading.Event()
        self._listener = socket.create_server(("127.0.0.1", 0), backlog=512)
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self.links = set()
        self._accept_thread = threading.Thread(target=self._accept, daemon=True)

    def _accept(self):
        with suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                link = Link(self, client)
                self.links.add(link)
                threading.Thread(target=link.serve, daemon=True).start()

    def once(self, needle, fault):
        """Use `fault(link, data)` as the hook for the first request that contains `needle`.

        Only the first 4 KiB of each `recv` are searched. Returns an event that is set when the
        fault fires.
        """
        fired = threading.Event()

        def hook(link, data):
            if needle not in data[:4096] or fired.is_set():
                return data
            fired.set()
            return fault(link, data)

        self.on_request = hook
        return fired

    def __enter__(self):
        self._accept_thread.start()
        return self

    def __exit__(self, *_):
        self.closing.set()
        self._listener.shutdown(socket.SHUT_RDWR)
        self._accept_thread.join()
        self._listener.close()
        for link in list(self.links):
            link.close()


def lose_reply(link, data):
    """A request hook: the server gets the request, but the link is cut in place of its reply."""
    link.drops_reply = True
    return data
