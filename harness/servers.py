"""Starts real server programs on free loopback ports: the shared helpers, and nginx."""

import getpass
import os
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import trustme

_INSTALLED_BIN = Path(__file__).parent.parent / ".servers" / "bin"
CAPPED_BYTES_PER_SECOND = 50_000_000
_SO_MAX_PACING_RATE = 47  # Linux's number; the socket module has no name for it


class MissingServerError(RuntimeError):
    """A server program is not installed."""


def keep_clients_on_loopback() -> None:
    """Set this process's environment so that AWS and HTTP clients stay on loopback.

    Otherwise AWS clients would use real credentials or probe the instance metadata address, and
    proxy settings would send loopback traffic elsewhere.
    """
    for name in list(os.environ):
        if name.startswith("AWS_"):
            del os.environ[name]
    os.environ.update(
        AWS_EC2_METADATA_DISABLED="true",
        AWS_ACCESS_KEY_ID="dummy-key",
        AWS_SECRET_ACCESS_KEY="dummy-secret",
        AWS_ENDPOINT_URL="http://127.0.0.1:1",
        AWS_DEFAULT_REGION="us-east-1",
        AWS_CONFIG_FILE=os.devnull,
        AWS_SHARED_CREDENTIALS_FILE=os.devnull,
        no_proxy="127.0.0.1,localhost",
    )


def find_program(name: str) -> str:
    """Return a program's path. Also looks where `install-servers.sh` puts programs."""
    path = shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin:{_INSTALLED_BIN}")
    if not path:
        raise MissingServerError(f"{name} is not installed; `make test` installs it")
    return path


def free_ports(count: int) -> list[int]:
    """Return `count` different loopback ports that were free a moment ago."""
    sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [listener.getsockname()[1] for listener in sockets]
    for listener in sockets:
        listener.close()
    return ports


@contextmanager
def run_server(
    command: Sequence[str],
    port: int,
    log: Path,
    env: dict[str, str] | None = None,
    fds: Sequence[int] = (),
) -> Iterator[None]:
    """Start `command`, wait until it listens on `port`, and stop it when the block ends.

    Its output goes to `log`. `env` is added to its environment, and it inherits the descriptors
    `fds`.
    """
    with log.open("wb") as output:
        process = subprocess.Popen(
            command, stdout=output, stderr=output, env={**os.environ, **(env or {})}, pass_fds=fds
        )
    try:
        deadline = time.monotonic() + 30
        while not _accepts_connections(port):
            if process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"{command[0]} did not start:\n{log.read_text()}")
            time.sleep(0.02)
        yield
    finally:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(10)
        process.kill()
        process.wait()


def _accepts_connections(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@dataclass(frozen=True)
class Certificates:
    """The PEM files of a throwaway certificate authority and a server certificate for loopback."""

    ca: Path
    chain: Path
    key: Path

    @classmethod
    def make(cls, folder: Path) -> "Certificates":
        # MinIO looks for the names public.crt and private.key.
        certificates = cls(folder / "ca.pem", folder / "public.crt", folder / "private.key")
        authority = trustme.CA()
        leaf = authority.issue_cert("127.0.0.1", "localhost")
        authority.cert_pem.write_to_path(certificates.ca)
        leaf.cert_chain_pems[0].write_to_path(certificates.chain)
        leaf.private_key_pem.write_to_path(certificates.key)
        return certificates


@dataclass(frozen=True)
class Nginx:
    """A running nginx. Each of its URLs serves the folder `root`."""

    root: Path
    url: str
    https_url: str
    capped_url: str
    """Limits each connection to `CAPPED_BYTES_PER_SECOND`, on Linux."""
    uneven_url: str
    """Has nginx's `limit_rate 50m`, under which some replies are sent at once and others wait."""
    gzip_url: str
    """Compresses replies whether or not the client accepts gzip, and therefore ignores ranges."""
    ca_file: Path
    access_log: Path
    """Has a line for each request: the status, the body bytes sent, and the path."""


@contextmanager
def nginx(root: Path, scratch: Path) -> Iterator[Nginx]:
    """Run nginx to serve `root`. Its configuration, certificates and logs go in `scratch`."""
    # nginx's limit_rate applies per request and lets the first second's bytes through at once, so
    # it would not slow down range requests. The kernel paces the connections instead: each one
    # inherits the pacing rate of this listening socket.
    capped_listener = socket.create_server(("127.0.0.1", 0), backlog=511)
    capped_listener.setblocking(False)
    if sys.platform == "linux":
        capped_listener.setsockopt(socket.SOL_SOCKET, _SO_MAX_PACING_RATE, CAPPED_BYTES_PER_SECOND)
    capped_port = capped_listener.getsockname()[1]
    http_port, https_port, uneven_port, gzip_port = free_ports(4)
    certificates = Certificates.make(scratch)
    temp_paths = " ".join(
        f"{kind}_temp_path {scratch};"
        for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    )
    (scratch / "nginx.conf").write_text(f"""
        daemon off; worker_processes 2; pid {scratch}/nginx.pid; error_log stderr;
        {f"user {getpass.getuser()};" if os.geteuid() == 0 else ""}
        events {{ worker_connections 2048; }}
        http {{
            {temp_paths}
            log_format sizes '$status $body_bytes_sent $uri';
            access_log {scratch}/access.log sizes;
            root {root}; sendfile on; keepalive_requests 100000;
            server {{ listen 127.0.0.1:{http_port}; }}
            server {{
                listen 127.0.0.1:{https_port} ssl;
                ssl_certificate {certificates.chain}; ssl_certificate_key {certificates.key};
            }}
            server {{ listen 127.0.0.1:{capped_port}; }}
            server {{ listen 127.0.0.1:{uneven_port}; limit_rate 50m; }}
            server {{
                listen 127.0.0.1:{gzip_port};
                location / {{ proxy_pass http://127.0.0.1:{gzip_port}/compressed/;
                    proxy_set_header Accept-Encoding gzip; proxy_http_version 1.1; }}
                location /compressed/ {{ alias {root}/; gzip on; gzip_types *; }}
            }}
        }}
    """)
    command = [find_program("nginx"), "-e", "stderr", "-p", str(scratch), "-c", "nginx.conf"]
    # nginx takes over the listening sockets that the NGINX variable names.
    inherited = {"NGINX": f"{capped_listener.fileno()};"}
    with (
        capped_listener,
        run_server(
            command, http_port, scratch / "nginx.log", inherited, [capped_listener.fileno()]
        ),
    ):
        yield Nginx(
            root,
            f"http://127.0.0.1:{http_port}",
            f"https://127.0.0.1:{https_port}",
            f"http://127.0.0.1:{capped_port}",
            f"http://127.0.0.1:{uneven_port}",
            f"http://127.0.0.1:{gzip_port}",
            certificates.ca,
            scratch / "access.log",
        )
