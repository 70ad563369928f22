"""How long a contender holds the GIL, sampled from outside by py-spy."""

import sys
from pathlib import Path

_SAMPLES_A_SECOND = 500


def sampling(command: list[str], profile: Path) -> list[str]:
    spy = [str(Path(sys.executable).with_name("py-spy")), "record", "--gil", "--nonblocking"]
    options = ["--rate", str(_SAMPLES_A_SECOND), "--format", "raw", "--output", str(profile)]
    return [*spy, *options, "--", *command]


def seconds_held(profile: Path) -> float:
    stacks = (line.rpartition(" ") for line in profile.read_text().splitlines())
    return sum(int(count) for stack, _, count in stacks if _is_timed(stack)) / _SAMPLES_A_SECOND


def _is_timed(stack: str) -> bool:
    """Another thread, or the main one in the job or in its loop's other tasks."""
    functions = {frame.partition(" (")[0].rpartition(".")[2] for frame in stack.split(";")}
    in_other_task = "run_forever" in functions and "measure" not in functions
    return in_other_task or bool(functions & {"_timed", "_bootstrap"})
