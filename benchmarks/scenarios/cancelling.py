"""How soon a cancelled load returns."""

import asyncio
import socket
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from benchmarks.loaders import Job, import_ours
from benchmarks.scenario import Contender, Params, Scenario


async def _seconds_to_cancel(load: Any, due: asyncio.Event) -> float:
    task = asyncio.create_task(load)
    await due.wait()
    start = time.perf_counter()
    task.cancel()
    await asyncio.wait([task])
    assert task.cancelled()
    return time.perf_counter() - start


def cancelled_half_way(name: str, stem: str) -> Contender:
    def prepare(params: Params) -> Job:
        aiotensor = import_ours(params)

        async def cancel() -> float:
            half = asyncio.Event()
            load = aiotensor.load(
                f"{params[stem]}.aiot", progress=lambda done, total: done > total / 2 and half.set()
            )
            return await _seconds_to_cancel(load, half)

        return cancel

    return Contender(name, "ours", prepare)


def _stalling_server(path: Path) -> str:
    """Answers small ranges, and sends only the first megabyte of large ones."""
    listener = socket.create_server(("127.0.0.1", 0))
    size = path.stat().st_size

    def serve(connection: socket.socket) -> None:
        with suppress(OSError), connection, path.open("rb") as file:
            while request := connection.recv(4096):
                first, last = map(int, request.split(b"bytes=")[1].split()[0].split(b"-"))
                connection.sendall(
                    f"HTTP/1.1 206 OK\r\nContent-Range: bytes {first}-{last}/{size}\r\n"
                    f"Content-Length: {last - first + 1}\r\n\r\n".encode()
                )
                connection.sendfile(file, first, min(last - first + 1, 1 << 20))

    def accept() -> None:
        while True:
            threading.Thread(target=serve, args=listener.accept()[:1], daemon=True).start()

    threading.Thread(target=accept, daemon=True).start()
    return f"http://127.0.0.1:{listener.getsockname()[1]}/model.aiot"


def _cancel_stalled(params: Params) -> Job:
    aiotensor = import_ours(params)
    url = _stalling_server(Path(f"{params['stem']}.aiot"))

    async def cancel() -> float:
        stalled = asyncio.Event()
        asyncio.get_running_loop().call_later(0.5, stalled.set)
        return await _seconds_to_cancel(aiotensor.load(url), stalled)

    return cancel


STALLED = Contender("from a stalled server", "ours", _cancel_stalled)

SCENARIOS = [
    Scenario(
        "cancel",
        "Cancel a load of 1 GB: the time until it returns",
        lambda shop: shop.files("1GB", "aiot") | {"served": f"{shop.nginx.url}/1GB"},
        [
            cancelled_half_way("from a file, half way", "stem"),
            cancelled_half_way("from nginx, half way", "served"),
            STALLED,
        ],
        most_rounds=3,
    )
]
