"""An HTTP server on loopback that a test can make misbehave."""

import hashlib
import socket
import struct
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit


class Request(BaseHTTPRequestHandler):
    """One request, with the methods that a handler answers it with. Runs on a server thread.

    `range` is the requested (first, last) byte positions, or None. `number` is the request's
    position in the server's log.
    """

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def do_GET(self):
        web = self.server.web
        range_header = self.headers.get("Range")
        self.range = range_header and tuple(
            map(int, range_header.removeprefix("bytes=").split("-"))
        )
        with web.lock:
            self.number = len(web.log)
            web.log.append((self.path, self.range, self.headers))
        web.handler(self)

    do_HEAD = do_POST = do_GET

    @property
    def is_data(self):
        """True if the range is long enough to be tensor data, and not the file's head or index."""
        return bool(self.range) and self.range[1] - self.range[0] > 100_000

    @property
    def file(self):
        """The bytes of the requested file, or None if there is no such file."""
        return self.server.web.files.get(unquote(urlsplit(self.path).path))

    def head(self, status, headers):
        """Send the status line and the headers, leaving out any header whose value is None."""
        self.send_response(status)
        for name, value in headers.items():
            if value is not None:
                self.send_header(name, str(value))
        self.end_headers()

    def reply(self, status, headers=None, body=b""):
        """Send a complete response."""
        self.head(status, {"Content-Length": len(body), **(headers or {})})
        self.body(body)

    def body(self, data):
        """Send body bytes and count them, unless this is a HEAD request."""
        data = b"" if self.command == "HEAD" else data
        self.server.web.sent_nbytes += len(data)
        self.wfile.write(data)

    def chunked(self, data):
        """Send `data` as the whole body, in chunked transfer encoding."""
        for start in range(0, len(data), 70_001):
            piece = data[start : start + 70_001]
            self.body(b"%x\r\n%s\r\n" % (len(piece), piece))
        self.wfile.write(b"0\r\n\r\n")

    def serve(self, *, headers=None, send=None, conditional=True, longest=1 << 62):
        """Serve the requested file or range correctly, except as the arguments say.

        - `headers` adds or replaces response headers. A value of None removes the header.
        - `send(data)` is called to send the body, in place of `body`.
        - `conditional=False` ignores If-Match.
        - `longest` shortens any range to that many bytes.
        """
        data = self.file
        if data is None:
            self.reply(404)
            return
        etag = f'"{hashlib.md5(data[-4096:]).hexdigest()}"'
        if conditional and self.headers.get("If-Match", etag) != etag:
            self.reply(412)
            return
        status, default_headers = 200, {"ETag": etag}
        if self.range:
            first, last = self.range
            if first >= len(data) or last < first:
                self.reply(416, {"Content-Range": f"bytes */{len(data)}"})
                return
            last = min(last, len(data) - 1, first + longest - 1)
            default_headers["Content-Range"] = f"bytes {first}-{last}/{len(data)}"
            status, data = 206, data[first : last + 1]
        self.head(status, {"Content-Length": len(data), **default_headers, **(headers or {})})
        send = send or self.body
        send(data)

    def stall(self, *_):
        """Set the server's `stalled` event, and send nothing more until the server closes."""
        self.server.web.stalled.set()
        self.server.web.closing.wait()

    def hang_up(self, *, reset=False):
        """Close the connection after this request, or abort it with a TCP reset if `reset`."""
        self.close_connection = True
        if reset:
            time.sleep(0.05)  # a reset discards what has not been delivered
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.rfile.close()
            self.connection.close()


class _Server(ThreadingHTTPServer):
    request_queue_size = 512

    def handle_error(self, *_):
        pass  # clients hang up on purpose

    def process_request(self, request, address):
        self.web.connections.append(request)
        super().process_request(request, address)


class Web:
    """A context manager that serves `files` (path to bytes) at `url`.

    Assign a function to `handler` to answer each `Request` differently. `log` has the (path, range,
    headers) of every request, `connections` every accepted socket, and `sent_nbytes` the total of
    the body bytes sent. With an `ssl.SSLContext` as `tls`, the server speaks HTTPS.
    """

    def __init__(self, tls=None):
        self.files = {}
        self.log = []
        self.connections = []
        self.sent_nbytes = 0
        self.handler = Request.serve
        self.lock = threading.Lock()
        self.stalled = threading.Event()
        self.closing = threading.Event()
        self._server = _Server(("127.0.0.1", 0), Request)
        self._server.web = self
        if tls:
            self._server.socket = tls.wrap_socket(self._server.socket, server_side=True)
        scheme = "https" if tls else "http"
        self.url = f"{scheme}://127.0.0.1:{self._server.server_port}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.005,), daemon=True).start()
        return self

    def drop_connections(self):
        for connection in self.connections:
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def __exit__(self, *_):
        self.closing.set()
        self._server.shutdown()
        self.drop_connections()
        self._server.server_close()
