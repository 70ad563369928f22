"""Runs a function in several real processes that form a gloo process group on loopback."""

import datetime
import multiprocessing
import os
import tempfile
import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

# The ranks are forked from a server that has done the slow imports once.
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    ["torch.distributed.checkpoint", "torch.distributed.fsdp", "aiotensor.modules.filling"]
)


def run_ranks(count: int, work: Callable[..., Any], *args: Any, timeout: float = 60) -> list[Any]:
    """Call `work(rank, *args)` on `count` ranks, and return a list with each rank's result.

    A rank that raised has the pair (exception class name, message) as its result, and a rank that
    died has None. `timeout` is the process group's, in seconds. The ranks are killed on return.
    """
    with tempfile.TemporaryDirectory() as folder, ExitStack() as cleanup:
        pipes = []
        for rank in range(count):
            receiver, sender = _context.Pipe(duplex=False)
            arguments = (rank, count, folder, timeout, dict(os.environ), sender, work, args)
            process = _context.Process(target=_rank_main, args=arguments)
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


def _rank_main(
    rank: int,
    count: int,
    folder: str,
    timeout: float,
    environment: dict[str, str],
    pipe: Any,
    work: Any,
    args: Any,
) -> None:
    from torch import distributed

    os.environ.update(environment, GLOO_SOCKET_IFNAME="lo")
    distributed.init_process_group(
        "gloo", f"file://{folder}/store", datetime.timedelta(seconds=timeout), count, rank
    )
    try:
        pipe.send(work(rank, *args))
    except BaseException as error:
        pipe.send((type(error).__name__, str(error)))
    # Wait to be killed. Exiting could break a collective that other ranks are still in.
    threading.Event().wait()
