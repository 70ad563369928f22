"""`load_into` with `patch=True`."""

import asyncio
import os
import struct
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch

import aiotensor
from aiotensor import IntegrityError, SourceChangedError, sync
from aiotensor.tensors import cuda
from tests.deltas.states import KEY, module_of, save_chain, state_of, stepped, versions, weights
from tests.support.compare import assert_same
from tests.support.gpus import KINDS, start_gpus
from tests.support.samples import MIB, flipped, noise


def patch(module, url, **options):
    """Patch the module, and return how many bytes that fetched."""
    with sync.Client() as client:
        sync.load_into(module, url, patch=True, client=client, **options)
    return client.stats.bytes_read


@pytest.mark.parametrize("options", [{}, {"atomic": True, "key": KEY}])
def test_a_patch_needs_only_the_delta(tmp_path, options):
    old = weights()
    new = stepped(old) | {"norm": noise(300, torch.bfloat16)}
    new["embed"][: MIB // 2] = 1  # a whole chunk among changed ones
    base, delta = save_chain(tmp_path, [old, new], compress=True, key=options.get("key"))
    os.remove(base)
    module = module_of(old)
    address, version = module.embed.data_ptr(), module.embed._version
    for _ in range(2):  # the second time, the module holds the result already
        patch(module, delta, **options)
        assert_same(state_of(module), new)
    assert module.embed.data_ptr() == address and module.embed._version > version


def test_a_module_that_is_behind_gets_the_deltas_it_missed(tmp_path):
    states = versions(4)
    urls = save_chain(tmp_path, states)
    module = module_of(states[1])
    assert patch(module, urls[3]) < MIB
    assert_same(state_of(module), states[3])


def test_tensors_that_hold_no_base_are_loaded_whole(tmp_path):
    states = versions(3)
    urls = save_chain(tmp_path, states)
    module = module_of(states[1])
    module.layer[-1] += 1
    module.norm = module.norm.float()
    assert MIB < patch(module, urls[2], atomic=True) < 2 * MIB
    assert_same(state_of(module), states[2] | {"norm": states[2]["norm"].float()})


def test_shared_memory_is_patched_once(tmp_path):
    def create():
        module = module_of(weights(1000))
        module.register_buffer("head", module.embed)
        module.register_buffer("part", module.layer[100:400])
        return module

    module, trained = create(), create()
    for tensor in (trained.embed, trained.layer):
        tensor.copy_(stepped({"": tensor})[""])
    patch(module, save_chain(tmp_path, [module, trained])[1])
    assert_same(state_of(module), state_of(trained))


@pytest.mark.parametrize("atomic", [False, True])
def test_memory_that_a_submodule_loads_itself_is_not_patched(tmp_path, atomic):
    def create(state):
        module = module_of(state)
        module.child = torch.nn.Module()
        module.child.register_buffer("part", module.layer[100:400])
        module.child.register_load_state_dict_pre_hook(lambda *args: None)
        return module

    module, trained = map(create, versions(2, 1000))
    patch(module, save_chain(tmp_path, [module, trained])[1], atomic=atomic)
    assert_same(state_of(module), state_of(trained))


def test_a_write_by_a_load_hook_is_noticed(tmp_path):
    module, trained = map(module_of, versions(2, 1000))
    module.child, trained.child = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)
    module.child.register_load_state_dict_pre_hook(lambda *args: module.norm.zero_())
    url, weight = save_chain(tmp_path, [module, trained])[1], module.child.weight.clone()
    with pytest.raises(SourceChangedError, match="'norm' was changed"):
        patch(module, url, atomic=True)
    assert torch.equal(module.child.weight, weight)


def test_missed_deltas_never_take_more_memory_than_the_tensor(tmp_path, monkeypatch):
    states = [{"w": noise(4000, torch.float32)}]
    for seed in range(1, 6):
        states.append({"w": states[-1]["w"].clone()})
        states[-1]["w"][:1500] = noise(1500, torch.float32, seed=seed)
    url, module, sizes = save_chain(tmp_path, states)[-1], module_of(states[0]), []

    def allocate(nbytes):
        sizes.append(nbytes)
        return memoryview(bytearray(nbytes))

    monkeypatch.setattr("aiotensor.pipeline.load.patch.allocate_pageable", allocate)
    patch(module, url)
    assert_same(state_of(module), states[-1])
    assert max(sizes) <= module.w.nbytes


def test_options_of_an_ordinary_load(tmp_path):
    old, new = versions(2, 1000)
    base, delta = save_chain(tmp_path, [{"model": old}, {"model": new}])
    with torch.inference_mode():
        module = module_of({name.upper(): tensor for name, tensor in old.items()})
    reports, options = [], {"root": "model", "rename": str.upper}
    patch(module, delta, progress=lambda *report: reports.append(report), **options)
    assert_same(module.EMBED, new["embed"])
    assert reports[-1][0] == reports[-1][1] > 0
    patch(module, delta, transform=lambda name, tensor: -tensor, **options)
    assert_same(module.EMBED, -new["embed"])
    patch(module, base, **options)
    assert_same(module.EMBED, old["embed"])


@pytest.mark.parametrize("key", [None, KEY])
async def test_a_damaged_or_swapped_chunk_leaves_the_module_untouched(tmp_path, key):
    old = {name: torch.zeros(2000, dtype=torch.bfloat16) for name in "ab"}
    new = {name: tensor.clone() for name, tensor in old.items()}
    new["a"][[5, 900]], new["b"][[7, 300]] = 1.0, 2.0
    path = Path(save_chain(tmp_path, [old, new], key=key)[1])
    file = path.read_bytes()
    (end,) = struct.unpack_from("<Q", file, len(file) - 64)
    middle = (16 + end) // 2
    damaged = [flipped(file, position, position % 8) for position in range(16, end)]
    damaged.append(file[:16] + file[middle:end] + file[16:middle] + file[end:])
    module = module_of(old)
    async with aiotensor.Client() as client:
        for content in damaged:
            path.write_bytes(content)
            with pytest.raises(IntegrityError, match="damaged"):
                await aiotensor.load_into(
                    module, path, patch=True, atomic=True, key=key, client=client
                )
            assert_same(state_of(module), old)


def test_a_write_before_the_commit_is_noticed(tmp_path):
    old, new = versions(2, 1000)
    module = module_of(old)

    @contextmanager
    def meddling_lock():
        assert_same(state_of(module), old)
        module.norm.data[0] += 1
        yield

    with pytest.raises(SourceChangedError, match="'norm' was changed"):
        patch(module, save_chain(tmp_path, [old, new])[1], atomic=True, lock=meddling_lock())
    assert_same(module.embed, old["embed"])


async def test_two_patches_at_once_are_not_added_up(tmp_path):
    old, new = versions(2)
    module, lock, url = module_of(old), asyncio.Lock(), save_chain(tmp_path, [old, new])[1]
    calls = [aiotensor.load_into(module, url, patch=True, atomic=True, lock=lock) for _ in range(3)]
    for result in await asyncio.gather(*calls, return_exceptions=True):
        assert isinstance(result, aiotensor.LoadReport | SourceChangedError)
    assert_same(state_of(module), new)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("budget", [MIB // 4, 64 * MIB])  # decoded changes need the larger
async def test_on_a_gpu(kind, budget, tmp_path, monkeypatch):
    states = versions(3)
    states[2]["layer"][:] = 1
    gpus = start_gpus(kind, monkeypatch)
    cuda.calls.set_device(gpus.last)
    gpus.use_new_stream()
    on_gpu = [{name: tensor.cuda() for name, tensor in state.items()} for state in states]
    urls = save_chain(tmp_path, on_gpu, compress=True)
    loaded = await aiotensor.load(urls[1], device="cuda")
    assert_same({name: gpus.peek(tensor) for name, tensor in loaded.items()}, states[1])
    os.remove(urls[0])
    module = module_of(states[1]).cuda()
    async with aiotensor.Client(max_inflight_bytes=budget) as client:
        await aiotensor.load_into(module, urls[2], patch=True, atomic=True, client=client)
    assert_same({name: gpus.peek(tensor) for name, tensor in state_of(module).items()}, states[2])
    gpus.close()
