"""Small tensors are loaded and saved without the calls that release the GIL."""

import ctypes
from pathlib import Path

import pytest
import torch

import aiotensor
from aiotensor.tensors import ops


@pytest.mark.parametrize("is_private_allocator_gone", [False, True])
@pytest.mark.parametrize("shape", [(), (0,), (3, 0, 2), (1, 1), (2, 3, 4)])
def test_host_tensors_are_like_those_of_torch_empty(
    shape: tuple[int, ...], is_private_allocator_gone: bool, monkeypatch: pytest.MonkeyPatch
) -> None:
    if is_private_allocator_gone:
        monkeypatch.setattr(ops, "_empty_strided_cpu", None)
    ours, usual = ops.empty_on_host(shape, torch.int16), torch.empty(shape, dtype=torch.int16)
    assert (ours.shape, ours.stride(), ours.dtype) == (usual.shape, usual.stride(), usual.dtype)
    assert ours.untyped_storage().resizable()
    assert ours.untyped_storage().nbytes() == usual.nbytes


async def test_no_call_for_each_tensor_releases_the_gil(
    tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    state = {f"t{number}": torch.rand(number + 1, 3) for number in range(300)}
    state |= {f"large{number}": torch.rand(1 << 17) for number in range(20)}
    calls = []

    def record(owner: object, name: str) -> None:
        original = getattr(owner, name)

        def recording(*args: object, **kwargs: object) -> object:
            if name != "memmove" or args[2] != state["large0"].nbytes:
                calls.append(name)
            return original(*args, **kwargs)

        monkeypatch.setattr(owner, name, recording)

    record(ctypes, "memmove")
    record(torch, "empty")
    for name in ("view", "copy_"):
        record(torch.Tensor, name)
    await aiotensor.save(state, tmp_path / "model.aiot")
    loaded = await aiotensor.load(tmp_path / "model.aiot")
    assert len(calls) < 10, set(calls)
    assert all(torch.equal(loaded[name], tensor) for name, tensor in state.items())
