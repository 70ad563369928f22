"""The load cases that several scenarios share: aiotensor, other libraries, and the probes.

A probe does the least work that could move the same bytes, to show the limit of the machine.
"""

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

from benchmarks.scenario import Case, Params, TimedCall
from harness import models

# aiotensor imports these modules, and its drivers, only when a call first needs them.
_LAZY_MODULES = [
    "aiotensor.tensors.select_state",
    "aiotensor.modules.filling",
    "aiotensor.tensors.mapped",
    "aiotensor.format.native.encryption",
]


def import_aiotensor(params: Params) -> Any:
    """Import aiotensor with its lazily imported modules, and return the package.

    No case is timed on its imports. A lag run is the exception: it leaves the lazy imports to the
    call, so that any stall that they cause on the event loop is counted.
    """
    if not params["measure_lag"]:
        drivers = [f"aiotensor.drivers.{name}.driver" for name in params.get("drivers", ["file"])]
        for module in [*_LAZY_MODULES, *drivers]:
            importlib.import_module(module)
    return importlib.import_module("aiotensor")


def check_tensors(state: dict[str, torch.Tensor], params: Params) -> None:
    if models.fingerprint(state) != params["fingerprint"]:
        raise SystemExit("the tensors that were loaded are not the ones that were saved")


def tensorizer_case_name(readers: int) -> str:
    return "tensorizer, 1 reader" if readers == 1 else f"tensorizer, {readers} readers"


def aiotensor_load(name: str, suffix: str, **options: Any) -> Case:
    """Return a case that calls `aiotensor.load` on `<stem>.<suffix>`, with `options`."""

    def prepare(params: Params) -> TimedCall:
        aiotensor = import_aiotensor(params)
        return partial(
            aiotensor.load,
            f"{params['stem']}.{suffix}",
            device=params.get("device", "cpu"),
            storage_options=params.get("storage_options"),
            **options,
        )

    return Case(name, "ours", prepare, suffix)


def tensorizer(readers: int) -> Case:
    def prepare(params: Params) -> TimedCall:
        from tensorizer import TensorDeserializer

        url, device = f"{params['stem']}.tensors", params.get("device", "cpu")
        return lambda: dict(TensorDeserializer(url, device=device, num_readers=readers))

    return Case(tensorizer_case_name(readers), "peer", prepare, "tensors")


def safetensors(backend: str) -> Case:
    def prepare(params: Params) -> TimedCall:
        from safetensors.torch import load_file

        path, device = f"{params['stem']}.safetensors", params.get("device", "cpu")
        load = partial(load_file, path, device=device, backend=backend)
        if backend == "mmap" and device == "cpu":  # clone, so that the tensors own their memory
            return lambda: {name: tensor.clone() for name, tensor in load().items()}
        return load

    return Case(f"safetensors, {backend}", "peer", prepare, "safetensors")


def _prepare_runai(params: Params) -> TimedCall:
    os.environ["RUNAI_STREAMER_S3_USE_VIRTUAL_ADDRESSING"] = "0"
    if params["stem"].startswith("s3:"):
        importlib.import_module("runai_model_streamer_s3")
    from runai_model_streamer import SafetensorsStreamer

    def load() -> dict[str, torch.Tensor]:
        with SafetensorsStreamer() as streamer:
            streamer.stream_file(f"{params['stem']}.safetensors")
            # The streamer's tensors are views of a buffer that it reuses.
            return {name: tensor.clone() for name, tensor in streamer.get_tensors()}

    return load


RUNAI = Case("Run:ai streamer", "peer", _prepare_runai, "safetensors")


def torch_load(suffix: str) -> Case:
    def prepare(params: Params) -> TimedCall:
        device = params.get("device", "cpu")
        return partial(torch.load, f"{params['stem']}.{suffix}", map_location=device)

    return Case("torch.load", "peer", prepare, suffix)


TORCH_LOAD = torch_load("pt")


def _fill_huge_pages(nbytes: int, threads: int, read: Callable[[memoryview, int], Any]) -> Any:
    """Fill one buffer of huge pages by calling `read(view, offset)` from several threads.

    The file and HTTP probes are built on this: raw bytes, with no tensors, checks or event loop.
    """
    memory = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE)
    memory.madvise(mmap.MADV_HUGEPAGE)
    view, read_nbytes = memoryview(memory), 8 << 20

    def read_at(offset: int) -> Any:
        return read(view[offset : offset + read_nbytes], offset)

    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(read_at, range(0, nbytes, read_nbytes)))
    return memory


def _prepare_file_probe(flags: int, threads: int, params: Params) -> TimedCall:
    fd = os.open(f"{params['stem']}.aiot", os.O_RDONLY | flags)
    return partial(
        _fill_huge_pages,
        params["nbytes"],
        threads,
        lambda view, offset: os.preadv(fd, [view], offset),
    )


_CORES = len(os.sched_getaffinity(0))
FILE_PROBE = Case("limit probe: preadv", "probe", partial(_prepare_file_probe, 0, _CORES), "aiot")
DISK_PROBE = Case("limit probe: direct I/O", "probe", partial(_prepare_file_probe, os.O_DIRECT, 8))


def _prepare_tensors_probe(params: Params) -> TimedCall:
    """Probe the cost of only creating 4 KiB tensors, from bytes that are already in memory."""
    rows = torch.zeros(params["nbytes"] // 4096, 2048, dtype=torch.bfloat16)
    return partial(torch.unbind_copy, rows)


TENSORS_PROBE = Case("limit probe: making the tensors", "probe", _prepare_tensors_probe)


def http_probe(connections: int) -> Case:
    """Return a probe that reads ranges with `http.client`, on one connection per thread."""

    def prepare(params: Params) -> TimedCall:
        url = urlsplit(params.get("probe_url") or f"{params['stem']}.aiot")
        connect: Any = http.client.HTTPConnection
        if url.scheme == "https":
            context = ssl.create_default_context(cafile=params["storage_options"]["ca_file"])
            connect = partial(http.client.HTTPSConnection, context=context)
        per_thread = threading.local()

        def read(view: memoryview, offset: int) -> None:
            if not hasattr(per_thread, "connection"):
                per_thread.connection = connect(url.netloc)
            headers = {"Range": f"bytes={offset}-{offset + len(view) - 1}"}
            per_thread.connection.request("GET", f"{url.path}?{url.query}", headers=headers)
            assert per_thread.connection.getresponse().readinto(view) == len(view)

        return partial(_fill_huge_pages, params["nbytes"], connections, read)

    return Case(f"limit probe: {connections} sockets", "probe", prepare, "aiot")


def _prepare_pinned_probe(params: Params) -> TimedCall:
    """Probe the cost of one copy from pinned memory to the GPU."""
    pinned = torch.empty(params["nbytes"], dtype=torch.uint8, pin_memory=True)
    return lambda: pinned.to("cuda", non_blocking=True)


PINNED_PROBE = Case("limit probe: pinned copy", "probe", _prepare_pinned_probe)
