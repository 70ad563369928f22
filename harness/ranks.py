"""Runs a function in several real processes that form a process group on loopback."""

import datetime
import multiprocessing
import os
import tempfile
import threading
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

# The ranks are forked from a server that has done the slow imports once.
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    ["torch.distributed.checkpoint", "torch.distributed.fsdp", "aiotensor.modules.filling"]
)


def run_ranks(
    count: int,
    work: Callable[..., Any],
    *args: Any,
    timeout: float = 60,
    backend: str | None = "gloo",
    first_gpu: int | None = None,
    binds_gpu: bool = False,
) -> list[Any]:
    """Call `work(rank, *args)` on `count` ranks, and return a list with each rank's result.

    A rank that raised has the pair (exception class name, message) as its result, and a rank that
    died has None. `timeout` is the process group's, in seconds. The ranks are killed on return.

    With `first_gpu`, the ranks take one GPU each from that one downwards, and share GPUs if there
    are too few. A rank selects its GPU, or with `binds_gpu` only passes it as `device_id`.
    """
    # CUDA does not work in a child that was forked after anything asked for a GPU.
    context = _context if first_gpu is None else multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder, ExitStack() as cleanup:
        pipes = []
        for rank in range(count):
            receiver, sender = context.Pipe(duplex=False)
            gpu = None if first_gpu is None else (first_gpu - rank) % (first_gpu + 1)
            join = partial(_join_group, rank, count, folder, timeout, backend, gpu, binds_gpu)
            arguments = (join, dict(os.environ), sender, partial(work, rank, *args))
            process = context.Process(target=_rank_main, args=arguments)
            process.start()
            sender.close()
            # The callbacks run in reverse order.
            for step in (process.close, process.join, process.kill, receiver.close):
                cleanup.callback(step)
            pipes.append(receiver)
        return [_receive_result(pipe) for pipe in pipes]


def _receive_result(pipe: Any) -> Any:
    try:
        return pipe.recv()
    except EOFError:
        return None


def _join_group(
    rank: int,
    count: int,
    folder: str,
    timeout: float,
    backend: str | None,
    gpu: int | None,
    binds_gpu: bool,
) -> None:
    import torch

    if gpu is not None and not binds_gpu:
        torch.cuda.set_device(gpu)
    torch.distributed.init_process_group(
        backend,
        f"file://{folder}/store",
        datetime.timedelta(seconds=timeout),
        count,
        rank,
        device_id=torch.device("cuda", gpu) if binds_gpu else None,
    )


def _rank_main(
    join: Callable[[], None], environment: dict[str, str], pipe: Any, work: Callable[[], Any]
) -> None:
    os.environ.update(environment, GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    try:
        join()
        pipe.send(work())
    except BaseException as error:
        pipe.send((type(error).__name__, str(error)))
    # Wait to be killed. Exiting could break a collective that other ranks are still in.
    threading.Event().wait()
