"""Collects the runs of one scenario, and formats them as a Markdown table."""

from dataclasses import dataclass, field
from statistics import mean, median
from typing import Any

from benchmarks.scenario import Case, Role, Scenario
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
class CaseResult:
    """Everything that was measured for one case."""

    case: Case
    runs: list[dict[str, Any]] = field(default_factory=list)
    """The figures of each timed run, as `measure.measure` returns them."""
    lags_ms: list[float] = field(default_factory=list)
    """How late each tick was, over all the lag runs."""
    gil_seconds: list[float] = field(default_factory=list)
    """How long the GIL was held in each py-spy run."""

    @property
    def median_seconds(self) -> float:
        return median(run["seconds"] for run in self.runs)


@dataclass
class ScenarioResult:
    """The results of one scenario, with a row for each case that ran."""

    scenario: Scenario
    rows: list[CaseResult]

    def fastest(self, role: Role) -> CaseResult | None:
        rows = (row for row in self.rows if row.case.role == role)
        return min(rows, key=lambda row: row.median_seconds, default=None)

    def as_markdown(self) -> str:
        """Return a heading and a table, or a list if the cases returned text summaries."""
        lines = ["", f"### {self.scenario.title} (`{self.scenario.name}`)", ""]
        if summarized := [row for row in self.rows if row.runs[0]["summary"]]:
            lines += [f"- {row.case.name}: {row.runs[0]['summary']}" for row in summarized]
        else:
            table = [_COLUMNS, ["---"] * len(_COLUMNS), *map(self._cells, self.rows)]
            lines += [f"| {' | '.join(cells)} |" for cells in table]
        return "\n".join(lines)

    def _cells(self, row: CaseResult) -> list[str]:
        times = [run["seconds"] for run in row.runs]
        peer = self.fastest("peer")
        lags = row.lags_ms
        return [
            row.case.name,
            f"{row.median_seconds:.3f} ({min(times):.3f}-{max(times):.3f})",
            f"{peer.median_seconds / row.median_seconds:.2f}" if peer else "",
            f"{median(run['cpu_seconds'] for run in row.runs):.2f}",
            f"{mean(row.gil_seconds):.2f}" if row.gil_seconds else "",
            f"{max(run['peak_nbytes'] for run in row.runs) >> 20}",
            f"{lag.percentile(lags, 0.99):.1f} / {max(lags):.0f}" if lags else "",
        ]
