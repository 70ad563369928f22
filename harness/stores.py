"""Starts MinIO and Redis on free loopback ports, each with a botocore or redis-py client."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness.servers import Certificates, find_program, free_ports, run_server

BUCKET = "models"


def _wait_until(is_ready: Callable[[], object]) -> None:
    deadline = time.monotonic() + 60
    while time.monotonic() < deadline:
        with suppress(Exception):
            if is_ready():
                return
        time.sleep(0.05)
    assert is_ready(), "the server did not become ready"


@dataclass(frozen=True)
class Service:
    """A running store. `client` reaches it without aiotensor. `ca_file` is set if it uses TLS."""

    url: str
    port: int
    client: Any
    ca_file: Path | None = None


@contextmanager
def minio(scratch: Path, *, secure: bool = False, region: str = "us-east-1") -> Iterator[Service]:
    """Run MinIO with an empty bucket `BUCKET`, over TLS if `secure`.

    It accepts the dummy credentials that `keep_clients_on_loopback` puts in the environment.
    """
    import botocore.config
    import botocore.session

    [port] = free_ports(1)
    ca_file = Certificates.make(scratch).ca if secure else None
    scheme = "https" if secure else "http"
    url = f"{scheme}://127.0.0.1:{port}"
    command = [find_program("minio"), "server", "--quiet", f"--address=127.0.0.1:{port}"]
    command += [f"--certs-dir={scratch}", str(scratch / "data")]
    settings = {
        "MINIO_ROOT_USER": os.environ["AWS_ACCESS_KEY_ID"],
        "MINIO_ROOT_PASSWORD": os.environ["AWS_SECRET_ACCESS_KEY"],
        "MINIO_SITE_REGION": region,
        "MINIO_BROWSER": "off",
        "MINIO_UPDATE": "off",
    }
    config = botocore.config.Config(signature_version="s3v4")
    client = botocore.session.Session().create_client(
        "s3", endpoint_url=url, region_name=region, config=config, verify=ca_file and str(ca_file)
    )
    with run_server(command, port, scratch / "minio.log", settings), closing(client):
        _wait_until(client.list_buckets)
        client.create_bucket(Bucket=BUCKET)
        yield Service(url, port, client, ca_file)


@contextmanager
def redis_server(scratch: Path, *arguments: str, secure: bool = False) -> Iterator[Service]:
    """Run Redis, with `arguments` added to its command line.

    With `secure`, the service's `url` uses TLS, but its `port` and `client` do not.
    """
    import redis

    port, secure_port = free_ports(2)
    command = [find_program("redis-server"), "--bind", "127.0.0.1", "--port", str(port)]
    command += ["--dir", str(scratch), "--save", "", *arguments]
    url, ca_file = f"redis://127.0.0.1:{port}", None
    if secure:
        certificates = Certificates.make(scratch)
        command += ["--tls-port", str(secure_port), "--tls-auth-clients", "no"]
        command += [
            "--tls-cert-file",
            str(certificates.chain),
            "--tls-key-file",
            str(certificates.key),
        ]
        url, ca_file = f"rediss://127.0.0.1:{secure_port}", certificates.ca
    with (
        run_server(command, port, scratch / "redis.log"),
        redis.Redis("127.0.0.1", port, socket_timeout=60) as client,
    ):
        yield Service(url, port, client, ca_file)


@contextmanager
def redis_cluster(scratch: Path) -> Iterator[Service]:
    """Run a Redis cluster of three nodes that share the 16,384 hash slots evenly."""
    import redis

    with ExitStack() as cleanup:
        nodes = []
        for number, slots in enumerate([(0, 5460), (5461, 10922), (10923, 16383)]):
            folder = scratch / str(number)
            folder.mkdir()
            [bus_port] = free_ports(1)
            arguments = ["--cluster-enabled", "yes", "--cluster-port", str(bus_port)]
            node = cleanup.enter_context(redis_server(folder, *arguments))
            nodes.append(node)
            node.client.execute_command("CLUSTER", "ADDSLOTSRANGE", *slots)
            node.client.execute_command("CLUSTER", "SET-CONFIG-EPOCH", number + 1)
            nodes[0].client.execute_command("CLUSTER", "MEET", "127.0.0.1", node.port, bus_port)
        _wait_until(lambda: all(n.client.cluster("INFO")["cluster_state"] == "ok" for n in nodes))
        client = cleanup.enter_context(redis.RedisCluster("127.0.0.1", nodes[0].port))
        yield Service(nodes[0].url, nodes[0].port, client)
