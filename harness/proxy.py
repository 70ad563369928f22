"""A TCP relay on loopback, for putting faults between a client and a real server."""

import socket
import threading
from contextlib import suppress


class Link:
    """One connection. A hook may call its methods; what it returns is passed on."""

    def __init__(self, proxy, client):
        self.client = client
        self.server = socket.create_connection(("127.0.0.1", proxy.target_port))
        self.loses_reply = False
        self.received_nbytes = 0
        self._proxy = proxy

    def cut(self):
        for end in (self.client, self.server):
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)
        return b""

    def stall(self):
        self._proxy.stalled.set()
        self._proxy.closing.wait()
        return b""

    def answer(self, status, code, headers=""):
        """As S3 would refuse."""
        body = f"<Error><Code>{code}</Code></Error>"
        head = f"HTTP/1.1 {status} No\r\nConnection: close\r\nContent-Length: {len(body)}\r\n"
        self.client.sendall(f"{head}{headers}\r\n{body}".encode())
        self.server.shutdown(socket.SHUT_WR)  # only now, as its closing cuts the client off too
        return b""

    def send_up(self):
        with suppress(OSError):
            while data := self.client.recv(1 << 18):
                self.server.sendall(self._proxy.on_request(self, data))
        self.cut()

    def send_down(self):
        with suppress(OSError):
            while (data := self.server.recv(1 << 18)) and not self.loses_reply:
                self.received_nbytes += len(data)
                self._proxy.received_nbytes += len(data)
                self.client.sendall(self._proxy.on_reply(self, data))
        self.cut()

    def serve(self):
        sending = threading.Thread(target=self.send_up, daemon=True)
        sending.start()
        self.send_down()
        sending.join()
        self.close()

    def close(self):
        self._proxy.links.discard(self)
        self.cut()
        self.client.close()
        self.server.close()


class Proxy:
    def __init__(self, target_port):
        self.target_port = target_port
        self.on_request = self.on_reply = lambda link, data: data
        self.received_nbytes = 0
        self.stalled, self.closing = threading.Event(), threading.Event()
        self._listener = socket.create_server(("127.0.0.1", 0), backlog=512)
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self.links = set()
        self._accepting = threading.Thread(target=self._accept, daemon=True)

    def _accept(self):
        with suppress(OSError):
            while True:
                self.links.add(link := Link(self, self._listener.accept()[0]))
                threading.Thread(target=link.serve, daemon=True).start()

    def once(self, needle, act):
        """Call `act(link, data)` for the first request that holds `needle`. Gives an event."""
        fired = threading.Event()

        def hook(link, data):
            if needle not in data[:4096] or fired.is_set():
                return data
            fired.set()
            return act(link, data)

        self.on_request = hook
        return fired

    def __enter__(self):
        self._accepting.start()
        return self

    def __exit__(self, *_):
        self.closing.set()
        self._listener.shutdown(socket.SHUT_RDWR)
        self._accepting.join()
        self._listener.close()
        for link in list(self.links):
            link.close()


def lose_reply(link, data):
    link.loses_reply = True
    return data
