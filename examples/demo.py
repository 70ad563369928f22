"""Save a model, serve it on loopback, and load it with verification while measuring loop lag.

Run it from a checkout: python -m examples.demo
"""

import argparse
import asyncio
import multiprocessing
import socket
import tempfile
import time
from pathlib import Path

from aiohttp import web

import aiotensor
from harness import lag, models


def serve(folder: str, listener: socket.socket) -> None:
    """Serve `folder` over HTTP. This runs in its own process, to keep it off the measured loop."""
    application = web.Application()
    application.router.add_static("/", folder)
    web.run_app(application, sock=listener, print=None)


async def save_and_load(folder: str, url: str, layers: int) -> None:
    state = models.llama_like(layers)
    print(f"Saving {len(state)} tensors")
    result = await aiotensor.save(state, Path(folder, "model.aiot"), progress=True)

    print(f"Loading {url}")
    async with lag.record_lag() as lags_ms:
        start = time.perf_counter()
        loaded = await aiotensor.load(url, verify="required", progress=True)
        seconds = time.perf_counter() - start

    assert models.fingerprint(loaded) == models.fingerprint(state)
    gigabytes = result.nbytes / 1e9
    print(
        f"Loaded and verified {gigabytes:.2f} GB in {seconds:.2f} s: {gigabytes / seconds:.2f} GB/s"
    )
    print(
        f"A 1 ms ticker on the same loop ran {lag.percentile(lags_ms, 0.99):.1f} ms late at the "
        f"99th percentile, and {max(lags_ms):.1f} ms at worst"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=4, help="the model's layers, of 0.09 GB each")
    layers = parser.parse_args().layers
    with (
        tempfile.TemporaryDirectory() as folder,
        socket.create_server(("127.0.0.1", 0)) as listener,
    ):
        server = multiprocessing.Process(target=serve, args=(folder, listener))
        server.start()
        try:
            url = f"http://127.0.0.1:{listener.getsockname()[1]}/model.aiot"
            asyncio.run(save_and_load(folder, url, layers))
        finally:
            server.terminate()
            server.join()


if __name__ == "__main__":
    main()
