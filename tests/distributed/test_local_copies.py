"""Ranks that each have their own copy of a checkpoint, as on the disks of separate nodes."""

import os
import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp

import aiotensor
from harness.ranks import run_ranks
from tests.support.compare import assert_same
from tests.support.samples import MIB, blocks, flipped

STATE = blocks(3, 3 * MIB)
NAMES = ["model.safetensors", "model.pt", "model.aiot", "sharded"]


def load_in_every_way(rank, root):
    """Return, for each checkpoint and way to load it, "same" or the text of the error."""
    os.chdir(root / f"node{rank}")

    def with_dcp(url):
        state = {name: torch.zeros_like(tensor) for name, tensor in STATE.items()}
        dcp.load(state, storage_reader=aiotensor.distributed.StorageReader(url, verify=False))
        return state

    def shared(url):
        with aiotensor.sync.Client(max_inflight_bytes=(1 + 63 * rank) * MIB) as client:
            return aiotensor.sync.distributed.load(url, verify=False, client=client)

    ways = [shared, lambda url: shared(os.path.abspath(url)), with_dcp]
    outcomes = []
    for name in NAMES:
        for load in ways:
            try:
                assert_same(dict(sorted(load(name).items())), STATE)
                outcomes.append("same")
            except (aiotensor.SourceChangedError, dcp.CheckpointException) as error:
                outcomes.append(str(error))
    return outcomes


@pytest.fixture
def root(tmp_path):
    first = tmp_path / "node0"
    (first / "sharded").mkdir(parents=True)
    torch.save(STATE, first / "model.pt")
    aiotensor.sync.save(STATE, first / "model.safetensors")
    aiotensor.sync.save(STATE, first / "model.aiot")
    aiotensor.sync.save(STATE, first / "sharded/model.safetensors", max_shard_bytes=4 * MIB)
    shutil.copytree(first, tmp_path / "node1", copy_function=shutil.copyfile)
    return tmp_path


def test_identical_copies_are_one_version(root):
    assert run_ranks(2, load_in_every_way, root) == [["same"] * 12] * 2


def test_copies_that_differ_in_one_bit_are_refused(root):
    copy = root / "node1"
    for path in [*copy.glob("model.*"), max(copy.glob("sharded/*.safetensors"))]:
        before = (root / "node0" / path.relative_to(copy)).stat()
        path.write_bytes(flipped(path.read_bytes(), before.st_size - MIB // 2))
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    for outcomes in run_ranks(2, load_in_every_way, root):
        assert len(outcomes) == 12
        assert all("different versions" in outcome for outcome in outcomes), outcomes
