"""Runs whose writer is killed: they resume exactly, and the next writer clears up."""

import itertools
import json
import os
import signal
import subprocess
import sys
import warnings
from contextlib import suppress
from pathlib import Path

import pytest
import torch

import aiotensor
from aiotensor import sync
from aiotensor.drivers.redis.table import Table
from aiotensor.drivers.store import Store
from aiotensor.runs.folder import LIST_NAME, step_name
from harness.ranks import run_ranks
from harness.stores import BUCKET
from tests.support.compare import assert_same
from tests.support.samples import MIB
from tests.support.stores import names_in


def test_training_that_is_killed_ends_as_if_it_never_was(tmp_path, minio, redis_server, name):
    folders = [str(tmp_path), f"s3://{BUCKET}/{name}", f"{redis_server.url}/{name}"]
    output = subprocess.check_output(
        [sys.executable, "-m", "tests.runs.killed_training", *folders],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"AWS_ENDPOINT_URL": minio.url},
    )
    # The killed trainers, the last trainer, and the two workers.
    assert json.loads(output) == dict.fromkeys(folders, [-signal.SIGKILL] * 6 + [0, 0, 0])


def die_during_a_write(rank, folder, options):
    measured = Store._measured

    async def dying(store, chunks, size, commit):
        sent = 0
        async for chunk in measured(store, chunks, size, commit):
            if sent > 16 * MIB:
                os.kill(os.getpid(), signal.SIGKILL)
            sent += sum(map(len, chunk if isinstance(chunk, list) else [chunk]))
            yield chunk

    Store._measured = dying
    state = {"small": torch.ones(8), "large": torch.zeros(40 * MIB, dtype=torch.uint8)}
    with (
        sync.Client(max_inflight_bytes=16 * MIB) as client,
        sync.CheckpointManager(folder, client=client, **options) as run,
    ):
        run.save(state, 2)


@pytest.mark.parametrize("options", [{}, {"max_shard_bytes": MIB}])
@pytest.mark.parametrize("folder", ["file", "s3", "redis"], indirect=True)
def test_the_next_writer_clears_what_a_killed_save_left(folder, options, name, request):
    def unfinished():
        """Return the uploads, chunks or temporary files of the killed save."""
        if folder.startswith("s3"):
            s3 = request.getfixturevalue("minio").client
            uploads = s3.list_multipart_uploads(Bucket=BUCKET).get("Uploads", [])
            return [upload for upload in uploads if upload["Key"].startswith(name)]
        if folder.startswith("redis"):
            redis = request.getfixturevalue("redis_server").client
            return list(redis.scan_iter(f"aiotensor:{name}/step-00000002*"))
        return list(Path(folder).glob(".aiotensor-*"))

    with sync.CheckpointManager(folder) as run:
        run.save({"w": torch.ones(2)}, 1)
    assert run_ranks(1, die_during_a_write, folder, options) == [None]
    assert unfinished()
    with sync.CheckpointManager(folder) as run:
        assert run.steps() == [1]
        run.save({"w": torch.ones(2)}, 3)
    assert not unfinished() and names_in(folder) == {LIST_NAME, step_name(1), step_name(3)}


@pytest.mark.parametrize("folder", ["memory", "redis"], indirect=True)
async def test_a_writer_can_die_at_every_change_to_the_store(folder, monkeypatch):
    """From the chosen write or deletion on, the store hears nothing more from the writer."""
    state, changes_left = {"a": torch.ones(4), "b": torch.ones(4)}, None

    def mortal(method):
        async def change(*args, **options):
            nonlocal changes_left
            if changes_left is not None and (changes_left := changes_left - 1) < 0:
                raise aiotensor.TransportError("dead")
            return await method(*args, **options)

        return change

    monkeypatch.setattr(Store, "write", mortal(Store.write))
    monkeypatch.setattr(Store, "delete", mortal(Store.delete))
    monkeypatch.setattr(Table, "put", mortal(Table.put))
    outcomes = set()
    async with aiotensor.Client() as client:

        async def save(url, step):
            options = {"keep": 1, "max_shard_bytes": 16, "client": client}
            async with aiotensor.CheckpointManager(url, **options) as run:
                await run.save(state, step)

        for limit in itertools.count():
            url = f"{folder}/{limit}"
            await save(url, 1)
            changes_left = limit
            with warnings.catch_warnings(action="ignore"), suppress(aiotensor.TransportError):
                await save(url, 2)
            has_survived, changes_left = changes_left >= 0, None
            async with aiotensor.CheckpointManager(url, client=client) as run:
                outcomes.add(tuple(steps := await run.steps()))
                for step in steps:
                    assert_same(await run.load(step), state)
            await save(url, 3)
            assert {name[:13] for name in names_in(url)} == {LIST_NAME[:13], "step-00000003"}, limit
            if has_survived:
                break
    assert outcomes == {(1,), (1, 2), (2,)}
