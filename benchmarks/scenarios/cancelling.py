"""Measures how soon a load returns after it is cancelled."""

import asyncio
import socket
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from benchmarks.loaders import import_aiotensor
from benchmarks.scenario import Case, Params, Scenario, TimedCall


async def _seconds_to_cancel(load: Any, should_cancel: asyncio.Event) -> float:
    """Start `load`, cancel it when `should_cancel` is set, and return how long it took to end."""
    task = asyncio.create_task(load)
    await should_cancel.wait()
    start = time.perf_counter()
    task.cancel()
    await asyncio.wait([task])
    assert task.cancelled()
    return time.perf_counter() - start


def _cancel_half_way(name: str, stem_key: str) -> Case:
    """Return a case that cancels a load from `params[stem_key]` when it is half done."""

    def prepare(params: Params) -> TimedCall:
        aiotensor = import_aiotensor(params)

        async def cancel() -> float:
            half_done = asyncio.Event()

            def on_progress(done: int, total: int) -> None:
                if done > total / 2:
                    half_done.set()

            load = aiotensor.load(f"{params[stem_key]}.aiot", progress=on_progress)
            return await _seconds_to_cancel(load, half_done)

        return cancel

    return Case(name, "ours", prepare)


def _start_stalling_server(path: Path) -> str:
    """Serve `path`, but stall after the first MiB of any longer range. Returns the URL."""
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
            connection, _ = listener.accept()
            threading.Thread(target=serve, args=(connection,), daemon=True).start()

    threading.Thread(target=accept, daemon=True).start()
    return f"http://127.0.0.1:{listener.getsockname()[1]}/model.aiot"


def _prepare_cancel_stalled(params: Params) -> TimedCall:
    aiotensor = import_aiotensor(params)
    url = _start_stalling_server(Path(f"{params['stem']}.aiot"))

    async def cancel() -> float:
        stalled = asyncio.Event()
        asyncio.get_running_loop().call_later(0.5, stalled.set)
        return await _seconds_to_cancel(aiotensor.load(url), stalled)

    return cancel


_CANCEL_STALLED = Case("from a stalled server", "ours", _prepare_cancel_stalled)

SCENARIOS = [
    Scenario(
        "cancel",
        "Cancel a load of 1 GB: the time until it returns",
        lambda fixtures: (
            fixtures.files("1GB", "aiot") | {"nginx_stem": f"{fixtures.nginx.url}/1GB"}
        ),
        [
            _cancel_half_way("from a file, half way", "stem"),
            _cancel_half_way("from nginx, half way", "nginx_stem"),
            _CANCEL_STALLED,
        ],
        max_rounds=3,
    )
]
