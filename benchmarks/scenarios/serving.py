"""Fills an existing module, memory-maps a file, and streams a checkpoint tensor by tensor."""

import mmap
from functools import partial
from typing import Any

import torch

import aiotensor
from benchmarks import loaders
from benchmarks.fixtures import MODELS, Fixtures
from benchmarks.loaders import import_aiotensor
from benchmarks.scenario import Case, Params, Scenario, TimedCall
from harness import models

_STREAMED_NBYTES = 125_000_000
_STREAMED_COUNT = 80


def _prepare_load_into(params: Params) -> TimedCall:
    import_aiotensor(params)
    # The weights are zeroed, so that the fingerprint matches only if the load fills them.
    state = MODELS[params["model"]]()
    module = models.as_module({name: tensor.zero_() for name, tensor in state.items()})

    async def fill() -> dict[str, torch.Tensor]:
        await aiotensor.load_into(module, f"{params['stem']}.aiot")
        return dict(module.named_parameters())

    return fill


def _touch_every_page(state: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Read one byte of each page, which makes the kernel map it. Returns `state`."""
    for tensor in state.values():
        tensor.view(-1).view(torch.uint8)[:: mmap.PAGESIZE].max()
    return state


def _aiotensor_mmap(name: str, suffix: str, touch: Any) -> Case:
    def prepare(params: Params) -> TimedCall:
        import_aiotensor(params)

        async def load() -> Any:
            return touch(
                await aiotensor.load(f"{params['stem']}.{suffix}", mmap=True, verify=False)
            )

        return load

    return Case(name, "ours", prepare)


def _prepare_safetensors_mmap(touch: Any, params: Params) -> TimedCall:
    from safetensors.torch import load_file

    return lambda: touch(load_file(f"{params['stem']}.safetensors", backend="mmap"))


def _mmap_scenario(name: str, title: str, touch: Any) -> Scenario:
    """Return a scenario that times mapping a file and then calling `touch(state)`."""
    return Scenario(
        name,
        title,
        lambda fixtures: fixtures.files("1GB", "aiot", "safetensors"),
        [
            _aiotensor_mmap("aiotensor, .aiot", "aiot", touch),
            _aiotensor_mmap("aiotensor, .safetensors", "safetensors", touch),
            Case("safetensors", "peer", partial(_prepare_safetensors_mmap, touch)),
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


def _stream_case(name: str, work: Any) -> Case:
    def prepare(params: Params) -> TimedCall:
        import_aiotensor(params)
        return partial(work, params["path"])

    return Case(name, "ours", prepare)


def _setup_stream(fixtures: Fixtures) -> Params:
    """Choose the path that the `create` case writes and the `stream` case then reads."""
    return {
        "path": str(fixtures.scratch("stream") / "10GB.aiot"),
        "nbytes": 1 << 28,
        "cached_paths": [],
    }


SCENARIOS = [
    Scenario(
        "into",
        "Fill an allocated 1 GB module from a cached file",
        lambda fixtures: fixtures.files("1GB", "aiot"),
        [
            Case("load_into", "ours", _prepare_load_into),
            Case("load", "peer", loaders.aiotensor_load("", "aiot").prepare),
        ],
    ),
    _mmap_scenario("mmap", "Map 1 GB unverified, and touch every page", _touch_every_page),
    _mmap_scenario("mmap-only", "Map 1 GB unverified, and touch nothing", lambda state: state),
    Scenario(
        "stream",
        "Stream 10 GB in tensors of 119 MiB",
        _setup_stream,
        [_stream_case("create", _write_stream), _stream_case("stream", _read_stream)],
        max_rounds=1,
    ),
]
