"""The runs of one scenario, and the table that shows them."""

from dataclasses import dataclass, field
from statistics import mean, median
from typing import Any

from benchmarks.scenario import Contender, Scenario
from harness import lag

_COLUMNS = [
    "",
    "Seconds (range)",
    "Speed, best peer = 1",
    "CPU s",
    "GIL s",
    "Added MiB",
    "Lag ms, p99 / worst",
]


@dataclass
class Entry:
    contender: Contender
    runs: list[dict[str, Any]] = field(default_factory=list)
    lateness: list[float] = field(default_factory=list)
    gil_seconds: list[float] = field(default_factory=list)

    @property
    def seconds(self) -> float:
        return median(run["seconds"] for run in self.runs)


@dataclass
class Result:
    scenario: Scenario
    entries: list[Entry]

    def best(self, role: str) -> Entry | None:
        entries = (entry for entry in self.entries if entry.contender.role == role)
        return min(entries, key=lambda entry: entry.seconds, default=None)

    def as_markdown(self) -> str:
        lines = ["", f"### {self.scenario.title} (`{self.scenario.name}`)", ""]
        if findings := [entry for entry in self.entries if entry.runs[0]["finding"]]:
            lines += [f"- {one.contender.name}: {one.runs[0]['finding']}" for one in findings]
        else:
            rows = [_COLUMNS, ["---"] * len(_COLUMNS), *map(self._cells, self.entries)]
            lines += [f"| {' | '.join(row)} |" for row in rows]
        return "\n".join(lines)

    def _cells(self, entry: Entry) -> list[str]:
        times, late, peer = [r["seconds"] for r in entry.runs], entry.lateness, self.best("peer")
        return [
            entry.contender.name,
            f"{entry.seconds:.3f} ({min(times):.3f}-{max(times):.3f})",
            f"{peer.seconds / entry.seconds:.2f}" if peer else "",
            f"{median(run['cpu_seconds'] for run in entry.runs):.2f}",
            f"{mean(entry.gil_seconds):.2f}" if entry.gil_seconds else "",
            f"{max(run['peak_nbytes'] for run in entry.runs) >> 20}",
            f"{lag.percentile(late, 0.99):.1f} / {max(late):.0f}" if late else "",
        ]
