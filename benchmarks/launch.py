"""Starts a fresh process for each run, so that no run inherits another's memory or threads.

Importing torch takes seconds, so most runs are forked from a server process that has imported torch
and started no threads. GPU runs and runs under py-spy get a new interpreter.

A forked process loads this module before it has set its environment variables, so the top level
may import only the standard library.
"""

import ctypes
import errno
import json
import mmap
import multiprocessing
import multiprocessing.connection
import multiprocessing.forkserver
import os
import re
import signal
import subprocess
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

_TIMEOUT_SECONDS = 600
_GIL_SAMPLES_PER_SECOND = 500

# From <linux/mman.h>, since Linux 5.14. They fault pages in as a read or a write would.
_MADV_POPULATE_READ = 22
_MADV_POPULATE_WRITE = 23


def run_case(
    scenario_name: str, case_index: int, params: dict[str, Any], gil_profile: Path | None = None
) -> dict[str, Any]:
    """Run one case once in a fresh process, and return the figures from `measure.measure`.

    With `gil_profile`, py-spy writes its samples to that file, for `gil_seconds` to read.
    Raises `subprocess.TimeoutExpired` if the run takes too long, and another
    `subprocess.SubprocessError` if it fails.
    """
    task = json.dumps([scenario_name, case_index, params])
    environment = os.environ | params.get("environment", {})
    if not gil_profile and params.get("device") != "cuda" and _can_prefault():
        return _call_in_fork(_measure, task, environment)

    command = [sys.executable, "-m", "benchmarks.measure", task]
    if gil_profile:
        command = _under_py_spy(command, gil_profile)
    process = subprocess.run(
        command, env=environment, timeout=_TIMEOUT_SECONDS, stdout=subprocess.PIPE
    )
    if process.returncode:
        raise _error_for_exit(task, process.returncode)
    # py-spy and the libraries under test may print lines of their own.
    json_lines = [line for line in process.stdout.splitlines() if line.startswith(b"{")]
    return json.loads(json_lines[-1])


def _error_for_exit(task: str, exit_code: int | None) -> subprocess.SubprocessError:
    if exit_code == -signal.SIGALRM:  # `measure` sets an alarm for the time limit
        return subprocess.TimeoutExpired(task, json.loads(task)[2]["time_limit_seconds"])
    return subprocess.SubprocessError(f"the run exited with {exit_code}")


def _measure(task: str) -> dict[str, Any]:
    from benchmarks import measure  # not before the environment is set

    return measure.run_task(task)


@cache
def _fork_server() -> multiprocessing.context.ForkServerContext:
    """Start the fork server, and return the context whose processes are forked from it."""
    context = multiprocessing.get_context("forkserver")
    # The preload list is global, and importing `harness.ranks` sets it too. It is therefore set
    # here, just before the server starts.
    context.set_forkserver_preload(["torch"])
    # torch imports NumPy, whose OpenBLAS would start a thread pool. No benchmark uses BLAS.
    original = dict(os.environ)
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    try:
        multiprocessing.forkserver.ensure_running()
    finally:
        _replace_environment(original)
    return context


def _replace_environment(environment: dict[str, str]) -> None:
    os.environ.clear()
    os.environ.update(environment)


def _call_in_fork(function: Callable[[str], Any], task: str, environment: dict[str, str]) -> Any:
    """Return `function(task)`, called in a new child of the fork server that has since exited."""
    context = _fork_server()
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_forked_main, args=(function, task, environment, sender))
    with receiver:
        with sender:
            process.start()
        try:
            if not receiver.poll(_TIMEOUT_SECONDS):
                raise subprocess.TimeoutExpired(task, _TIMEOUT_SECONDS)
            return receiver.recv()
        except EOFError:
            process.join(_TIMEOUT_SECONDS)  # let it finish printing its traceback
            raise _error_for_exit(task, process.exitcode) from None
        finally:
            # The process is not left to exit by itself, because some peers leave threads running.
            process.kill()
            process.join()
            process.close()


def _forked_main(
    function: Callable[[str], Any],
    task: str,
    environment: dict[str, str],
    sender: multiprocessing.connection.Connection,
) -> None:
    _replace_environment(environment)
    with open(os.devnull, "wb") as devnull:  # keep what peers print out of the tables
        os.dup2(devnull.fileno(), sys.stdout.fileno())
    _prefault_inherited_pages()
    sender.send(function(task))


def _madvise(address: int, nbytes: int, advice: int) -> int:
    """Call madvise(2). Returns 0 on success, otherwise the error number."""
    libc = ctypes.CDLL(None, use_errno=True)
    failed = libc.madvise(ctypes.c_void_p(address), ctypes.c_size_t(nbytes), advice)
    return ctypes.get_errno() if failed else 0


def _can_prefault() -> bool:
    """True if the kernel supports `_prefault_inherited_pages`. Otherwise no run is forked."""
    return os.path.exists("/proc/self/pagemap") and _madvise(0, 0, _MADV_POPULATE_WRITE) == 0


def _prefault_inherited_pages() -> None:
    """Take now the page faults that a forked process would take and a new interpreter would not.

    A child copies each inherited page when it first writes to the page, which even a change of a
    reference count does. It also starts with the pages of shared libraries unmapped, and mapping
    them later would count as added memory. So every page that is resident in the parent is faulted
    in here. Unlike `gc.collect()`, this leaves the collector's state alone, as lag runs require.
    """
    mappings = Path("/proc/self/maps").read_text().splitlines()
    with open(f"/proc/{os.getppid()}/pagemap", "rb") as pagemap:
        for mapping in mappings:
            addresses, permissions = mapping.split()[:2]
            # [vdso], [vvar] and [vsyscall] belong to the kernel.
            if not permissions.startswith("r") or " [v" in mapping:
                continue
            start, end = (int(address, 16) for address in addresses.split("-"))
            is_copy_on_write = permissions[1] == "w" and permissions[3] == "p"
            advice = _MADV_POPULATE_WRITE if is_copy_on_write else _MADV_POPULATE_READ
            for address, nbytes in _resident_ranges(pagemap.fileno(), start, end):
                error = _madvise(address, nbytes, advice)
                if error not in (0, errno.ENOMEM):  # ENOMEM: unmapped since `mappings` was read
                    raise OSError(error, f"cannot prefault {mapping}")


def _resident_ranges(pagemap_fd: int, start: int, end: int) -> list[tuple[int, int]]:
    """Return (address, nbytes) for each run of resident pages between two addresses."""
    # A pagemap has a 64-bit word for each page. Its top bit is set if the page is resident.
    page = mmap.PAGESIZE
    words = os.pread(pagemap_fd, (end - start) // page * 8, start // page * 8)
    top_bytes = words[7::8] if sys.byteorder == "little" else words[::8]
    runs = re.finditer(rb"[\x80-\xff]+", top_bytes)
    return [(start + run.start() * page, len(run[0]) * page) for run in runs]


def _under_py_spy(command: list[str], profile: Path) -> list[str]:
    """Wrap `command` so that py-spy samples the stack of whichever thread holds the GIL."""
    py_spy = [str(Path(sys.executable).with_name("py-spy")), "record", "--gil", "--nonblocking"]
    options = ["--rate", str(_GIL_SAMPLES_PER_SECOND), "--format", "raw", "--output", str(profile)]
    return [*py_spy, *options, "--", *command]


def gil_seconds(profile: Path) -> float:
    """Return how long the timed call held the GIL, according to a profile from `run_case`."""
    samples = 0
    for line in profile.read_text().splitlines():
        stack, _, count = line.rpartition(" ")
        if _is_timed(stack):
            samples += int(count)
    return samples / _GIL_SAMPLES_PER_SECOND


def _is_timed(stack: str) -> bool:
    """True if a sampled stack is work of the timed call, and not setup or checking.

    That is the case in `measure._timed`, in any event loop task but the one that runs
    `measure.measure`, and in any thread but the main one (other threads start in `_bootstrap`).
    The busy thread, which runs `_spin`, does not count.
    """
    functions = {frame.partition(" (")[0].rpartition(".")[2] for frame in stack.split(";")}
    if "_spin" in functions:
        return False
    in_other_task = "run_forever" in functions and "measure" not in functions
    return in_other_task or bool(functions & {"_timed", "_bootstrap"})
