"""aiotensor's copies run on the calling thread alone, and the application keeps its parallelism."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest
import torch
from torch import nn

from aiotensor import sync

pytestmark = pytest.mark.skipif(not torch.backends.openmp.is_available(), reason="needs OpenMP")

THREADS = 3


@pytest.fixture
def counts(monkeypatch: pytest.MonkeyPatch) -> Iterator[list[int]]:
    """Record torch's thread count at each operation that may copy a large tensor."""
    recorded: list[int] = []

    def record(owner: object, name: str) -> None:
        original = getattr(owner, name)

        def recording(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
            if tensor.numel() > 1000:
                recorded.append(torch.get_num_threads())
            return original(tensor, *args, **kwargs)

        monkeypatch.setattr(owner, name, recording)

    for name in ("copy_", "to", "clone", "contiguous"):
        record(torch.Tensor, name)
    record(torch, "equal")
    before = torch.get_num_threads()
    torch.set_num_threads(THREADS)
    yield recorded
    torch.set_num_threads(before)


def test_copies_are_single_threaded_and_callbacks_are_not(
    tmp_path: Path, counts: list[int]
) -> None:
    path, weight = tmp_path / "model.aiot", torch.rand(512, 512).T
    module = nn.Linear(512, 512, bias=False, dtype=torch.float64)
    with torch.device("meta"):
        empty = nn.Linear(512, 512, bias=False, dtype=torch.float64)
    counts.clear()  # initializing the modules made copies too
    in_callbacks = set()

    def transform(name: str, tensor: torch.Tensor) -> torch.Tensor:
        in_callbacks.add(torch.get_num_threads())
        return tensor

    with sync.Client() as client:
        sync.save({"weight": weight, "tied": weight}, path, transform=transform, client=client)
        sync.load(path, dtype="bfloat16", client=client)
        sync.load(path, dtype="bfloat16", transform=transform, client=client)
        sync.save({"weight": weight}, path, client=client)
        sync.load_into(module, path, client=client)
        sync.load_into(module, path, transform=transform, client=client)
        sync.load_into(empty, path, transform=transform, client=client)
        sync.verify(path, module=module, client=client)
    assert set(counts) == {1}
    assert in_callbacks == {THREADS}
    assert torch.get_num_threads() == THREADS


def test_the_atomic_commit_keeps_its_threads(tmp_path: Path, counts: list[int]) -> None:
    module = nn.Linear(512, 512, bias=False)
    sync.save(module, tmp_path / "model.aiot")
    sync.load_into(module, tmp_path / "model.aiot", atomic=True)
    assert counts == [THREADS]
