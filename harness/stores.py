"""MinIO and Redis on free loopback ports, each with a client of its own makers."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness.servers import Certificates, free_ports, program, running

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
    url: str
    port: int
    client: Any
    ca_file: Path | None = None


@contextmanager
def minio(scratch: Path, *, secure: bool = False, region: str = "us-east-1") -> Iterator[Service]:
    """It has the bucket `BUCKET`, and takes the dummy credentials in the environment."""
    import botocore.config
    import botocore.session

    [port] = free_ports(1)
    ca_file = Certificates.make(scratch).ca if secure else None
    url = f"http{'s' * secure}://127.0.0.1:{port}"
    command = [program("minio"), "server", "--quiet", f"--address=127.0.0.1:{port}"]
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
    with running(command, port, scratch / "minio.log", settings), closing(client):
        _wait_until(client.list_buckets)
        client.create_bucket(Bucket=BUCKET)
        yield Service(url, port, client, ca_file)


@contextmanager
def redis_server(scratch: Path, *arguments: str, secure: bool = False) -> Iterator[Service]:
    """With `secure`, `url` is a TLS port and the client uses a plain one."""
    import redis

    port, secure_port = free_ports(2)
    command = [program("redis-server"), "--bind", "127.0.0.1", "--port", str(port)]
    command += ["--dir", str(scratch), "--save", "", *arguments]
    url, ca_file = f"redis://127.0.0.1:{port}", None
    if secure:
        made = Certificates.make(scratch)
        command += ["--tls-port", str(secure_port), "--tls-auth-clients", "no"]
        command += ["--tls-cert-file", str(made.chain), "--tls-key-file", str(made.key)]
        url, ca_file = f"rediss://127.0.0.1:{secure_port}", made.ca
    with (
        running(command, port, scratch / "redis.log"),
        redis.Redis("127.0.0.1", port, socket_timeout=60) as client,
    ):
        yield Service(url, port, client, ca_file)


@contextmanager
def redis_cluster(scratch: Path) -> Iterator[Service]:
    import redis

    with ExitStack() as cleanup:
        nodes = []
        for number, slots in enumerate([(0, 5460), (5461, 10922), (10923, 16383)]):
            (folder := scratch / str(number)).mkdir()
            [bus] = free_ports(1)
            arguments = ["--cluster-enabled", "yes", "--cluster-port", str(bus)]
            nodes.append(node := cleanup.enter_context(redis_server(folder, *arguments)))
            node.client.execute_command("CLUSTER", "ADDSLOTSRANGE", *slots)
            node.client.execute_command("CLUSTER", "SET-CONFIG-EPOCH", number + 1)
            nodes[0].client.execute_command("CLUSTER", "MEET", "127.0.0.1", node.port, bus)
        _wait_until(lambda: all(n.client.cluster("INFO")["cluster_state"] == "ok" for n in nodes))
        client = cleanup.enter_context(redis.RedisCluster("127.0.0.1", nodes[0].port))
        yield Service(nodes[0].url, nodes[0].port, client)
