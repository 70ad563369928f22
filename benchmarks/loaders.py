"""The ways to load. Each takes a scenario's parameters and gives the function to time."""

import http.client
import importlib
import mmap
import os
import ssl
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any
from urllib.parse import urlsplit

import torch

from benchmarks.scenario import Contender, Params

Job = Callable[[], Any]

_PUT_OFF = ["tensors.select_state", "modules.filling", "tensors.mapped", "format.native.encryption"]


def import_ours(params: Params) -> Any:
    """Imports are outside the timing for every contender, so also those that we put off.

    A run that measures loop lag, and not speed, leaves those to the call.
    """
    drivers = [f"drivers.{name}" for name in params.get("drivers", ["file.driver"])]
    for module in [] if params["ticking"] else [*_PUT_OFF, *drivers]:
        importlib.import_module(f"aiotensor.{module}")
    return importlib.import_module("aiotensor")


def ours(name: str, suffix: str, **options: Any) -> Contender:
    def prepare(params: Params) -> Job:
        aiotensor = import_ours(params)
        return partial(
            aiotensor.load,
            f"{params['stem']}.{suffix}",
            device=params.get("device", "cpu"),
            storage_options=params.get("storage_options"),
            **options,
        )

    return Contender(name, "ours", prepare)


def tensorizer(readers: int) -> Contender:
    def prepare(params: Params) -> Job:
        from tensorizer import TensorDeserializer

        url, device = f"{params['stem']}.tensors", params.get("device", "cpu")
        return lambda: dict(TensorDeserializer(url, device=device, num_readers=readers))

    return Contender(f"tensorizer, {readers} reader{'s' * (readers > 1)}", "peer", prepare)


def safetensors(backend: str) -> Contender:
    def prepare(params: Params) -> Job:
        from safetensors.torch import load_file

        path, device = f"{params['stem']}.safetensors", params.get("device", "cpu")
        load = partial(load_file, path, device=device, backend=backend)
        if backend == "mmap" and device == "cpu":  # mapped tensors do not own their memory
            return lambda: {name: tensor.clone() for name, tensor in load().items()}
        return load

    return Contender(f"safetensors, {backend}", "peer", prepare)


def _runai(params: Params) -> Job:
    os.environ["RUNAI_STREAMER_S3_USE_VIRTUAL_ADDRESSING"] = "0"
    if params["stem"].startswith("s3:"):
        importlib.import_module("runai_model_streamer_s3")
    from runai_model_streamer import SafetensorsStreamer

    def load() -> dict[str, torch.Tensor]:
        with SafetensorsStreamer() as streamer:
            streamer.stream_file(f"{params['stem']}.safetensors")
            # Its tensors are views of a buffer that it reuses.
            return {name: tensor.clone() for name, tensor in streamer.get_tensors()}

    return load


RUNAI = Contender("Run:ai streamer", "peer", _runai)


def torch_load(suffix: str) -> Contender:
    def prepare(params: Params) -> Job:
        device = params.get("device", "cpu")
        return partial(torch.load, f"{params['stem']}.{suffix}", map_location=device)

    return Contender("torch.load", "peer", prepare)


TORCH_LOAD = torch_load("pt")


def fill_huge_pages(nbytes: int, threads: int, read: Callable[[memoryview, int], Any]) -> Any:
    """The limit probes: bare bytes into one block, with no tensors, checks or event loop."""
    memory = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE)
    memory.madvise(mmap.MADV_HUGEPAGE)
    view, step = memoryview(memory), 8 << 20
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(lambda at: read(view[at : at + step], at), range(0, nbytes, step)))
    return memory


def _file_probe(flags: int, threads: int, params: Params) -> Job:
    fd = os.open(f"{params['stem']}.aiot", os.O_RDONLY | flags)
    return partial(
        fill_huge_pages, params["nbytes"], threads, lambda view, at: os.preadv(fd, [view], at)
    )


_CORES = len(os.sched_getaffinity(0))
FILE_PROBE = Contender("limit probe: preadv", "probe", partial(_file_probe, 0, _CORES))
DISK_PROBE = Contender("limit probe: direct I/O", "probe", partial(_file_probe, os.O_DIRECT, 8))


def _tensors_probe(params: Params) -> Job:
    rows = torch.zeros(params["nbytes"] // 4096, 2048, dtype=torch.bfloat16)
    return partial(torch.unbind_copy, rows)


TENSORS_PROBE = Contender("limit probe: making the tensors", "probe", _tensors_probe)


def http_probe(connections: int) -> Contender:
    def prepare(params: Params) -> Job:
        url = urlsplit(params.get("probe_url") or f"{params['stem']}.aiot")
        connect: Any = http.client.HTTPConnection
        if url.scheme == "https":
            context = ssl.create_default_context(cafile=params["storage_options"]["ca_file"])
            connect = partial(http.client.HTTPSConnection, context=context)
        own = threading.local()

        def read(view: memoryview, offset: int) -> None:
            if not hasattr(own, "connection"):
                own.connection = connect(url.netloc)
            span = {"Range": f"bytes={offset}-{offset + len(view) - 1}"}
            own.connection.request("GET", f"{url.path}?{url.query}", headers=span)
            assert own.connection.getresponse().readinto(view) == len(view)

        return partial(fill_huge_pages, params["nbytes"], connections, read)

    return Contender(f"limit probe: {connections} sockets", "probe", prepare)


def _pinned_probe(params: Params) -> Job:
    pinned = torch.empty(params["nbytes"], dtype=torch.uint8, pin_memory=True)
    return lambda: pinned.to("cuda", non_blocking=True)


PINNED_PROBE = Contender("limit probe: pinned copy", "probe", _pinned_probe)
