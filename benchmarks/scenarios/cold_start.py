"""Times a whole program, from the start of its interpreter until its tensors are in memory.

Each case is the source of a program, so that it imports nothing but what a user's program would.
"""

import json
import subprocess
import sys
import time
from textwrap import dedent

from benchmarks.fixtures import Fixtures
from benchmarks.scenario import Case, OwnFigures, Params, Role, Scenario, TimedCall

# All processes share the monotonic clock, so the program can report when it had the tensors.
_PROGRAM = """
import contextlib, os, signal, sys, time
from harness import busy

signal.setitimer(signal.ITIMER_REAL, {time_limit_seconds})  # so as not to outlive a stopped run
path = sys.argv[1]
with busy.busy_thread() if {busy} else contextlib.nullcontext():
    exec({load!r})
    loaded_at, cpu_seconds = time.monotonic(), busy.cpu_seconds()

import json
from harness import memory, models

report = [loaded_at, cpu_seconds, memory.peak_nbytes(), models.fingerprint(state)]
print(json.dumps(report), flush=True)
os._exit(0)
"""


def _program(name: str, role: Role, suffix: str, load: str) -> Case:
    """Return a case that runs the source `load`, which reads the file `path` into `state`."""

    def prepare(params: Params) -> TimedCall:
        source = _PROGRAM.format(
            busy=params["busy"],
            time_limit_seconds=params.get("time_limit_seconds", 0),
            load=dedent(load),
        )
        command = [sys.executable, "-c", source, f"{params['stem']}.{suffix}"]

        def run() -> OwnFigures:
            start = time.monotonic()
            output = subprocess.check_output(command)
            loaded_at, cpu_seconds, peak_nbytes, fingerprint = json.loads(output.splitlines()[-1])
            if fingerprint != params["fingerprint"]:
                raise SystemExit("the tensors that were loaded are not the ones that were saved")
            return OwnFigures(loaded_at - start, cpu_seconds, peak_nbytes)

        return run

    return Case(name, role, prepare, suffix)


def _setup(fixtures: Fixtures) -> Params:
    files = fixtures.files("1GB", "aiot", "safetensors", "tensors", "flashpack")
    return files | {"new_interpreter": True}


_AIOTENSOR = """
    import asyncio, aiotensor
    state = asyncio.run(aiotensor.load(path))
"""
_SAFETENSORS_MMAP = """
    from safetensors.torch import load_file
    state = {name: tensor.clone() for name, tensor in load_file(path, backend="mmap").items()}
"""
_SAFETENSORS_PREAD = """
    from safetensors.torch import load_file
    state = load_file(path, backend="pread")
"""
_TENSORIZER = """
    from tensorizer import TensorDeserializer
    state = dict(TensorDeserializer(path, device="cpu", num_readers=2))
"""
_FLASHPACK = """
    os.environ["FLASHPACK_CPU_PARALLEL_READ"] = "1"
    from flashpack.deserialization import iterate_from_flash_tensor, read_flashpack_file
    state = dict(iterate_from_flash_tensor(*read_flashpack_file(path)))
"""
_FASTSAFETENSORS = """
    from fastsafetensors import SafeTensorsFileLoader
    loader = SafeTensorsFileLoader(None, "cpu", nogds=True, max_threads=2)
    loader.add_filenames({0: [path]})
    buffer = loader.copy_files_to_device(max_copy_block_size=64 << 20)
    state = {name: buffer.get_tensor(name) for name in loader.get_keys()}
"""

SCENARIOS = [
    Scenario(
        "cold-start",
        "Start an interpreter, import a library and load 1 GB from a cached file",
        _setup,
        [
            # The event loop is in another process, so lag and GIL runs would measure nothing.
            _program("aiotensor", "reference", "aiot", _AIOTENSOR),
            _program("safetensors, mmap", "peer", "safetensors", _SAFETENSORS_MMAP),
            _program("safetensors, pread", "peer", "safetensors", _SAFETENSORS_PREAD),
            _program("tensorizer, 2 readers", "peer", "tensors", _TENSORIZER),
            _program("flashpack", "peer", "flashpack", _FLASHPACK),
            _program("fastsafetensors, 2 threads", "peer", "safetensors", _FASTSAFETENSORS),
        ],
    )
]
