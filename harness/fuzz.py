"""A seeded mutation fuzzer for the parsers: `python -m harness.fuzz TARGET --seconds N`.

Each run damages one file of a valid checkpoint, and reads the result through the public calls. A
finding is any error other than an `AiotensorError`, a run that takes seconds of CPU time, or one
that takes much memory. A run depends only on the target, the seed and its number, so
`--only NUMBER` repeats it and shows the traceback.
"""

import argparse
import asyncio
import faulthandler
import io
import itertools
import pickletools
import random
import resource
import sys
import time
import traceback
import warnings
import zipfile
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import aiotensor
from aiotensor.drivers import memory
from aiotensor.format.native import layout
from harness import fuzz_samples
from harness.fuzz_samples import Files

_FOLDER = "memory://fuzz/"
_MAX_CPU_SECONDS = 5
_MAX_GROWTH_KIB = 256 << 10
_HANG_SECONDS = 120
# A small file may describe large tensors, such as broadcasts. These are verified but not loaded.
_MAX_LOADED_NBYTES = 16 << 20
_NUMBERS = [0, 1, 2, 3, 8, 9, 31, 64, 65] + [
    (1 << bits) + step for bits in (7, 8, 15, 16, 24, 31, 32, 40, 63, 64) for step in (-1, 0)
]
_OPCODES = [opcode.code.encode("latin1") for opcode in pickletools.opcodes if not opcode.arg]

Mutator = Callable[[bytes, random.Random], bytes]


def mutate_bytes(data: bytes, rng: random.Random) -> bytes:
    """Flip a bit, plant a boundary number, or delete, copy or cut off a range."""
    start = rng.randrange(len(data) + 1)
    other, length = rng.randrange(len(data) + 1), rng.choice([1, 1, 2, 4, 8, 30, 200])
    match rng.randrange(12):
        case 0 | 1 | 2:
            new = bytes(byte ^ 1 << rng.randrange(8) for byte in data[start : start + 1])
        case 3 | 4 | 5 | 6:
            width = rng.choice([1, 2, 4, 8])
            number = rng.choice(_NUMBERS) % (1 << 8 * width)
            new = number.to_bytes(width, rng.choice(["little", "little", "big"]))
        case 7 | 8:
            new = data[other : other + length]
        case 9:
            return data[:start] + data[start + length :]
        case 10:
            return data[:start] + data[other : other + length] + data[start:]
        case _:
            return data[:start]
    return data[:start] + new + data[start + len(new) :]


def mutate_pickle(data: bytes, rng: random.Random) -> bytes:
    """Replace, insert or delete whole opcodes, which gets further than changing bytes does."""
    stream, bounds = io.BytesIO(data), [0]
    try:
        while stream.tell() < len(data):  # the older layouts have several pickles in a row
            bounds += [stream.tell() for _ in pickletools.genops(stream)]
    except (ValueError, OverflowError, MemoryError):
        pass
    if len(bounds) < 3 or rng.random() < 0.2:
        return mutate_bytes(data, rng)
    at, other = rng.randrange(len(bounds) - 1), rng.randrange(len(bounds) - 1)
    number = rng.choice(_NUMBERS) * rng.choice([1, 1, -1])
    new = rng.choice(
        [
            data[bounds[other] : bounds[other + 1]],
            data[bounds[other] : bounds[min(other + rng.randrange(8), len(bounds) - 1)]],
            b"\x8a\x09" + number.to_bytes(9, "little", signed=True),  # LONG1
            b"h" + rng.randbytes(1),  # BINGET, which fetches any earlier object
            rng.choice(_OPCODES),
            b"",
        ]
    )
    return data[: bounds[at]] + new + data[bounds[at + (rng.random() < 0.8)] :]


def mutate_zipped_pickle(data: bytes, rng: random.Random) -> bytes:
    """Damage the pickle of a zip archive, and write the archive again with correct CRCs."""
    output = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(data)) as old, zipfile.ZipFile(output, "w") as new:
        for name in old.namelist():
            content = old.read(name)
            is_pickle = name.endswith("data.pkl")
            new.writestr(
                zipfile.ZipInfo(name), mutate_pickle(content, rng) if is_pickle else content
            )
    return output.getvalue()


def mutate_tar_member(data: bytes, rng: random.Random) -> bytes:
    """Damage one member of a tar archive, or else the archive itself."""
    members = fuzz_samples.untar(data)
    if not members or rng.random() < 0.3:
        return mutate_bytes(data, rng)
    name = rng.choice(list(members))
    return fuzz_samples.tar(members | {name: mutate_pickle(members[name], rng)})


def mutate_native(data: bytes, rng: random.Random) -> bytes:
    """Damage the chunks or the index of an .aiot file, and give it a correct trailer."""
    offset, *_ = layout.TRAILER.unpack(data[-layout.TRAILER.size :])
    chunks, index = data[:offset], data[offset : -layout.TRAILER.size]
    if rng.random() < 0.5:
        chunks = mutate_bytes(chunks, rng)[:offset].ljust(offset, b"\0")
    else:
        index = mutate_bytes(index, rng)
    return chunks + index + layout.ending(offset, index, b"")


@dataclass(frozen=True)
class Target:
    samples: Callable[[], list[Files]]
    mutate_main: Mutator
    """Damages the file that is opened. The bytes of the other files are damaged blindly."""


TARGETS = {
    "coded": Target(fuzz_samples.coded_files, mutate_native),
    "gguf": Target(fuzz_samples.gguf_files, mutate_bytes),
    "dcp": Target(fuzz_samples.dcp_folders, mutate_pickle),
    "pickle": Target(fuzz_samples.torch_pickles, mutate_zipped_pickle),
    "zip": Target(fuzz_samples.torch_archives, mutate_bytes),
    "legacy": Target(fuzz_samples.torch_legacy_files, mutate_pickle),
    "tar": Target(fuzz_samples.torch_tar_files, mutate_tar_member),
}


@dataclass
class Outcome:
    runs: int = 0
    loaded: int = 0
    """The runs in which the damaged checkpoint was accepted."""
    findings: dict[str, int] = field(default_factory=dict)
    """Each kind of finding, with the number of the first run that had it."""


def _damaged(target: Target, samples: list[Files], rng: random.Random) -> Files:
    files = dict(rng.choice(samples))
    main = next(iter(files))
    name = rng.choice([main, rng.choice(list(files))])
    for _ in range(rng.choice([1, 1, 1, 2, 4])):
        files[name] = (target.mutate_main if name == main else mutate_bytes)(files[name], rng)
    return files


async def _read(files: Files, client: aiotensor.Client, verify: bool) -> None:
    stored = {_FOLDER + name: memory.MemorySource(data) for name, data in files.items()}
    url = next(iter(stored))
    memory.objects.update(stored)
    try:
        async with aiotensor.open(url, client=client) as checkpoint:
            nbytes = sum(info.nbytes for info in checkpoint.tensors.values())
        if nbytes > _MAX_LOADED_NBYTES:
            await aiotensor.verify(url, client=client)
        else:
            await aiotensor.load(url, verify=verify, client=client)
    finally:
        for key in stored:
            del memory.objects[key]


def _peak_kib() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


async def fuzz(
    name: str,
    numbers: Iterable[int],
    *,
    seed: int = 0,
    seconds: float = float("inf"),
    on_run: Callable[[int], None] = lambda number: None,
) -> Outcome:
    """Do the runs with these numbers, stopping early after `seconds`. Prints each new finding."""
    target, outcome = TARGETS[name], Outcome()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        samples = target.samples()
        async with aiotensor.Client() as client:
            for sample in samples:  # a sample that is refused would exercise nothing
                await _read(sample, client, True)
            deadline = time.monotonic() + seconds
            for number in itertools.takewhile(lambda _: time.monotonic() < deadline, numbers):
                on_run(number)
                rng = random.Random(f"{name} {seed} {number}")
                files = _damaged(target, samples, rng)
                peak_kib, start, finding, details = _peak_kib(), time.process_time(), None, ""
                try:
                    await _read(files, client, rng.random() < 0.5)
                    outcome.loaded += 1
                except aiotensor.AiotensorError:
                    pass
                except Exception as error:
                    frame = traceback.extract_tb(error.__traceback__)[-1]
                    finding = f"{type(error).__name__} at {frame.filename}:{frame.lineno}"
                    details = traceback.format_exc(limit=-6)
                if time.process_time() - start > _MAX_CPU_SECONDS:
                    finding = f"a slow run ({number})"
                if _peak_kib() - peak_kib > _MAX_GROWTH_KIB:
                    finding = f"a huge allocation ({number})"
                outcome.runs += 1
                if finding and outcome.findings.setdefault(finding, number) == number:
                    print(f"run {number}: {finding}\n{details}", flush=True)
    return outcome


def _watch_for_hang(number: int) -> None:
    """End the process with a traceback if this run hangs. Its number is the last one shown."""
    print(f"run {number}", end="\r", file=sys.stderr, flush=True)
    faulthandler.dump_traceback_later(_HANG_SECONDS, exit=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m harness.fuzz", description=__doc__)
    parser.add_argument("target", choices=TARGETS)
    parser.add_argument("--seconds", type=float, default=60, help="how long to run (default: 60)")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", type=int, metavar="NUMBER", help="repeat one run")
    arguments = parser.parse_args()
    numbers = itertools.count() if arguments.only is None else [arguments.only]
    outcome = asyncio.run(
        fuzz(
            arguments.target,
            numbers,
            seed=arguments.seed,
            seconds=arguments.seconds,
            on_run=_watch_for_hang,
        )
    )
    print(
        f"{arguments.target}: {outcome.runs:,} runs, {outcome.loaded:,} loaded, "
        f"{len(outcome.findings)} findings"
    )
    sys.exit(bool(outcome.findings))


if __name__ == "__main__":
    main()
