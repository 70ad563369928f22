"""Real servers on free loopback ports: how to run one, and nginx."""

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

INSTALLED = Path(__file__).parent.parent / ".servers" / "bin"
CAPPED_BYTES_PER_SECOND = 50_000_000
_SO_MAX_PACING_RATE = 47


class MissingServerError(RuntimeError):
    pass


def keep_clients_on_loopback() -> None:
    """AWS clients probe a metadata address, and proxy settings would take traffic elsewhere."""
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


def program(name: str) -> str:
    path = shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin:{INSTALLED}")
    if not path:
        raise MissingServerError(f"{name} is not installed; `make test` installs it")
    return path


def free_ports(count: int) -> list[int]:
    sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [held.getsockname()[1] for held in sockets]
    for held in sockets:
        held.close()
    return ports


@contextmanager
def running(
    command: Sequence[str],
    port: int,
    log: Path,
    env: dict[str, str] | None = None,
    fds: Sequence[int] = (),
) -> Iterator[None]:
    with log.open("wb") as output:
        process = subprocess.Popen(
            command, stdout=output, stderr=output, env={**os.environ, **(env or {})}, pass_fds=fds
        )
    try:
        deadline = time.monotonic() + 30
        while not _accepts(port):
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


def _accepts(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@dataclass(frozen=True)
class Certificates:
    ca: Path
    chain: Path
    key: Path

    @classmethod
    def make(cls, folder: Path) -> "Certificates":
        made = cls(folder / "ca.pem", folder / "public.crt", folder / "private.key")
        authority = trustme.CA()
        leaf = authority.issue_cert("127.0.0.1", "localhost")
        authority.cert_pem.write_to_path(made.ca)
        leaf.cert_chain_pems[0].write_to_path(made.chain)
        leaf.private_key_pem.write_to_path(made.key)
        return made


@dataclass(frozen=True)
class Nginx:
    """Each URL serves `root`."""

    root: Path
    url: str
    https_url: str
    capped_url: str
    gzip_url: str
    """Compresses whatever the client accepts, and so ignores ranges."""
    ca_file: Path
    access_log: Path


@contextmanager
def nginx(root: Path, scratch: Path) -> Iterator[Nginx]:
    # limit_rate is per request and lets a second's worth through at once, so it would not hold
    # back ranges. The kernel paces each connection instead, by an option that they inherit.
    paced = socket.create_server(("127.0.0.1", 0), backlog=511)
    paced.setblocking(False)
    if sys.platform == "linux":
        paced.setsockopt(socket.SOL_SOCKET, _SO_MAX_PACING_RATE, CAPPED_BYTES_PER_SECOND)
    capped = paced.getsockname()[1]
    plain, secure, gzip = free_ports(3)
    certificates = Certificates.make(scratch)
    temporary = " ".join(
        f"{kind}_temp_path {scratch};"
        for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    )
    (scratch / "nginx.conf").write_text(f"""
        daemon off; worker_processes 2; pid {scratch}/nginx.pid; error_log stderr;
        {f"user {getpass.getuser()};" if os.geteuid() == 0 else ""}
        events {{ worker_connections 2048; }}
        http {{
            {temporary}
            log_format sizes '$status $body_bytes_sent $uri';
            access_log {scratch}/access.log sizes;
            root {root}; sendfile on; keepalive_requests 100000;
            server {{ listen 127.0.0.1:{plain}; }}
            server {{
                listen 127.0.0.1:{secure} ssl;
                ssl_certificate {certificates.chain}; ssl_certificate_key {certificates.key};
            }}
            server {{ listen 127.0.0.1:{capped}; }}
            server {{
                listen 127.0.0.1:{gzip};
                location / {{ proxy_pass http://127.0.0.1:{gzip}/compressed/;
                    proxy_set_header Accept-Encoding gzip; proxy_http_version 1.1; }}
                location /compressed/ {{ alias {root}/; gzip on; gzip_types *; }}
            }}
        }}
    """)
    command = [program("nginx"), "-e", "stderr", "-p", str(scratch), "-c", "nginx.conf"]
    inherited = {"NGINX": f"{paced.fileno()};"}
    with paced, running(command, plain, scratch / "nginx.log", inherited, [paced.fileno()]):
        yield Nginx(
            root,
            f"http://127.0.0.1:{plain}",
            f"https://127.0.0.1:{secure}",
            f"http://127.0.0.1:{capped}",
            f"http://127.0.0.1:{gzip}",
            certificates.ca,
            scratch / "access.log",
        )
