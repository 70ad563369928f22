"""The two building blocks of a benchmark: a scenario, and the cases that it compares."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Literal

Params = dict[str, Any]
"""What a scenario's setup passes to its cases. It travels to each run's process as JSON.

A scenario may add keys for its own cases. The shared code reads these:

- `model`: a key of `fixtures.MODELS`.
- `nbytes`: the size of the tensors. It also sets how much memory is touched before a run.
- `fingerprint`: the hash that the loaded tensors must have.
- `stem`, `output`: the path or URL to load from or save to, without its suffix.
- `cached_paths`, `uncached_paths`: files to read into, or evict from, the page cache before a run.
- `device`, `storage_options`: passed on to the library under test.
- `drivers`: the aiotensor drivers to import before the timing starts.
- `environment`: variables to set in the run's process. A forked run has already imported torch, so
  a variable that torch reads on import has no effect.
- `probe_url`: where the HTTP probe reads, if not at `stem`.
- `new_interpreter`: true if the timed call starts an interpreter that does the work. No memory is
  touched beforehand, and any busy thread is left to that interpreter.

The runner adds these:

- `measure_lag`: true for a run that measures event loop lag.
- `busy`: true if a busy thread runs during the timed call.
- `time_limit_seconds`: how long the timed call of a peer or a probe may take.
"""

TimedCall = Callable[[], Any]
"""The function that a run times. It may be async. The type of its result decides what is recorded:

- A dict is taken for loaded tensors, and is checked against the `fingerprint` parameter.
- A float is a duration in seconds, and replaces the duration of the whole call.
- An `OwnFigures` replaces the duration, the CPU time and the memory.
- A str is a summary, and is printed in place of the case's row.
"""

Role = Literal["ours", "peer", "probe", "reference"]
"""How a case is treated in the results.

- `ours`: the aiotensor call under test. Only these cases get the extra lag and GIL runs.
- `peer`: what aiotensor is compared with, usually another library. Speeds are relative to the
  fastest peer, and to the fastest whose name starts with "tensorizer" or "safetensors".
- `probe`: the least work that could do the job, which shows the limit of the machine.
- `reference`: shown in the results, but neither a peer nor given extra runs.
"""


@dataclass(frozen=True)
class OwnFigures:
    """What a timed call measured by itself, because another process did the work."""

    seconds: float
    cpu_seconds: float
    peak_nbytes: int


@dataclass(frozen=True)
class Case:
    """One way of doing a scenario's job, and one row of the scenario's table."""

    name: str
    role: Role
    prepare: Callable[[Params], TimedCall]
    """Does the imports and other untimed work in the run's process. Returns the call to time."""
    suffix: str | None = None
    """The suffix of the one file that the case loads. Its runs skip caching the other files."""


@dataclass(frozen=True)
class Scenario:
    """A job, such as loading 1 GB from a file, and the cases that are compared on it."""

    name: str
    """Selects the scenario on the command line."""
    title: str
    setup: Callable[[Any], Params]
    """Takes the `Fixtures` and creates what the cases need. Runs once, in the main process."""
    cases: list[Case] = field(default_factory=list)
    run_by_default: bool = True
    """False if the scenario runs only when it is named on the command line."""
    max_rounds: int = 1000
    """Caps each kind of run. It is low in scenarios that measure memory or lag, not speed."""
    busy: bool = False
    """True if one more thread runs Python code during each timed call."""

    def busy_variant(self) -> "Scenario":
        """Return the same job beside a busy thread.

        The probes are left out: they wait for the GIL too, so they would not show a limit.
        """
        return replace(
            self,
            name=f"{self.name}-busy",
            title=f"{self.title}, beside a busy thread",
            cases=[case for case in self.cases if case.role != "probe"],
            busy=True,
        )
