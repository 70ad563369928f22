"""Kills a training run again and again, while two workers follow it.

    python -m tests.runs.killed_training FOLDER...

Every trainer and worker is forked from this process, which has done the slow imports and has no
threads. The program prints what became of each folder, as JSON.
"""

import asyncio
import json
import multiprocessing
import os
import random
import signal
import sys
import threading
import time

import torch

import aiotensor
from examples import training
from harness.models import fingerprint
from tests.support.compare import assert_same

STEPS = 24
KILLS = 6
KEY = bytes(range(32))


def fork(function, *args):
    process = multiprocessing.get_context("fork").Process(target=function, args=args, daemon=True)
    process.start()
    return process


def train_until_killed(folder, options, steps_to_live, delay):
    trainer, steps_left = training.Trainer(), iter(range(steps_to_live, -STEPS, -1))
    train_step = trainer.train_step

    def doomed_step():
        if not next(steps_left):
            threading.Timer(delay, os.kill, (os.getpid(), signal.SIGKILL)).start()
        train_step()

    trainer.train_step = doomed_step
    training.train(trainer, folder, STEPS - 1, **options)
    os.kill(os.getpid(), signal.SIGKILL)


def train_to_the_end(folder, options, expected):
    training.train(trainer := training.Trainer(), folder, STEPS, **options)
    assert_same(trainer.state_dict(), expected)


def follow(folder, versions):
    """Hold each version that comes. Between two swaps, the model must be the one of its label."""

    async def work():
        model, held = training.new_model(), -1
        async with aiotensor.CheckpointManager(folder, key=KEY) as run:
            async for _ in run.watch(interval=0.05):
                before = fingerprint(model.state_dict())
                loading = asyncio.ensure_future(run.load_into(model, root="model"))
                seen = set()
                while not (await asyncio.wait([loading], timeout=0.01))[0]:
                    seen.add(fingerprint(model.state_dict()))
                step = loading.result().step
                assert step >= held and fingerprint(model.state_dict()) == versions[step]
                assert seen <= {before, versions[step]}
                if (held := step) == STEPS:
                    return

    asyncio.run(asyncio.wait_for(work(), 250))


def main(folders):
    torch.set_num_threads(1)
    trainer, versions = training.Trainer(), {}
    while trainer.step < STEPS:
        trainer.train_step()
        versions[trainer.step] = fingerprint(trainer.model.state_dict())
    expected, results = trainer.state_dict(), {}
    # Every child would otherwise set up each store's client library again.
    for folder in folders:
        aiotensor.sync.exists(folder)
    while threading.active_count() > 1:
        time.sleep(0.01)
    for seed, folder in enumerate(folders):
        chance = random.Random(seed)
        workers = [fork(follow, folder, versions) for _ in range(2)]
        codes = []
        for life in range(KILLS + 1):
            options = {"key": KEY, "max_shard_bytes": 300_000 if life % 2 else None}
            options["full_every"] = 3 if life % 3 else None
            if life < KILLS:
                moment = chance.randint(2, 4), chance.uniform(0, 0.05)
                process = fork(train_until_killed, folder, options, *moment)
            else:
                process = fork(train_to_the_end, folder, options, expected)
            process.join()
            codes.append(process.exitcode)
        for worker in workers:
            worker.join(None if codes[-1] == 0 else 0)
        results[folder] = codes + [worker.exitcode for worker in workers]
    print(json.dumps(results))


if __name__ == "__main__":
    main(sys.argv[1:])
