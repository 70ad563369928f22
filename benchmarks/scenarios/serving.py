"""Filling modules, mapping files, and streaming more than is held."""

import mmap
from functools import partial
from typing import Any

import torch

import aiotensor
from benchmarks import loaders
from benchmarks.loaders import Job, import_ours
from benchmarks.scenario import Contender, Params, Scenario
from benchmarks.workshop import MODELS, Workshop
from harness import models

_STREAMED_NBYTES = 125_000_000
_STREAMED_COUNT = 80


def _load_into(params: Params) -> Job:
    import_ours(params)
    module = models.as_module({n: t.zero_() for n, t in MODELS[params["model"]]().items()})

    async def fill() -> dict[str, torch.Tensor]:
        await aiotensor.load_into(module, f"{params['stem']}.aiot")
        return dict(module.named_parameters())

    return fill


def _touched(state: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    for tensor in state.values():
        tensor.view(-1).view(torch.uint8)[:: mmap.PAGESIZE].max()
    return state


def _mapped(name: str, suffix: str, touch: Any) -> Contender:
    def prepare(params: Params) -> Job:
        import_ours(params)

        async def load() -> Any:
            return touch(
                await aiotensor.load(f"{params['stem']}.{suffix}", mmap=True, verify=False)
            )

        return load

    return Contender(name, "ours", prepare)


def _mapped_by_safetensors(touch: Any, params: Params) -> Job:
    from safetensors.torch import load_file

    return lambda: touch(load_file(f"{params['stem']}.safetensors", backend="mmap"))


def _mapping(name: str, title: str, touch: Any) -> Scenario:
    return Scenario(
        name,
        title,
        lambda shop: shop.files("1GB", "aiot", "safetensors"),
        [
            _mapped("aiotensor, .aiot", "aiot", touch),
            _mapped("aiotensor, .safetensors", "safetensors", touch),
            Contender("safetensors", "peer", partial(_mapped_by_safetensors, touch)),
        ],
    )


async def _write_stream(path: str) -> None:
    async with aiotensor.create(path) as writer:
        for number in range(_STREAMED_COUNT):
            await writer.write(
                str(number), torch.full((_STREAMED_NBYTES,), number, dtype=torch.uint8)
            )


async def _read_stream(path: str) -> None:
    async with aiotensor.open(path) as checkpoint:
        async for name, tensor in checkpoint.stream():
            assert tensor[-1] == int(name)


def _streaming(name: str, work: Any) -> Contender:
    def prepare(params: Params) -> Job:
        import_ours(params)
        return partial(work, params["path"])

    return Contender(name, "ours", prepare)


def _large_file(shop: Workshop) -> Params:
    return {"path": str(shop.scratch("stream") / "10GB.aiot"), "nbytes": 1 << 28, "warm": []}


SCENARIOS = [
    Scenario(
        "into",
        "Fill an allocated 1 GB module from a cached file",
        lambda shop: shop.files("1GB", "aiot"),
        [
            Contender("load_into", "ours", _load_into),
            Contender("load", "peer", loaders.ours("", "aiot").prepare),
        ],
    ),
    _mapping("mmap", "Map 1 GB unverified, and touch every page", _touched),
    _mapping("mmap-only", "Map 1 GB unverified, and touch nothing", lambda state: state),
    Scenario(
        "stream",
        "Stream 10 GB in tensors of 119 MiB",
        _large_file,
        [_streaming("create", _write_stream), _streaming("stream", _read_stream)],
        most_rounds=1,
    ),
]
