"""Real processes that form a gloo group on loopback."""

import datetime
import multiprocessing
import os
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    ["torch.distributed.checkpoint", "torch.distributed.fsdp", "aiotensor.modules.filling"]
)


def run_ranks(count: int, work: Callable[..., Any], *args: Any, timeout: float = 60) -> list[Any]:
    """What `work(rank, *args)` returns or raises on each rank, or None where the rank died."""
    with tempfile.TemporaryDirectory() as folder, ExitStack() as cleanup:
        pipes = []
        for rank in range(count):
            ours, theirs = _context.Pipe(duplex=False)
            arguments = (rank, count, folder, timeout, dict(os.environ), theirs, work, args)
            process = _context.Process(target=_serve, args=arguments)
            process.start()
            theirs.close()
            for step in (process.close, process.join, process.kill, ours.close):
                cleanup.callback(step)
            pipes.append(ours)
        return [_outcome(pipe) for pipe in pipes]


def _outcome(pipe: Any) -> Any:
    try:
        return pipe.recv()
    except EOFError:
        return None


def _serve(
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
    multiprocessing.Event().wait()  # leaving would break the others' last collective
