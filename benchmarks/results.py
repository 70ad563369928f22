"""Collects the runs of one scenario, formats them as Markdown, and stores them as JSON."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import mean, median
from typing import Any

from benchmarks.scenario import Role
from harness import lag

_BASELINE_LIBRARIES = ("tensorizer", "safetensors")
_COLUMNS = [
    "",
    "Seconds (range)",
    "Speed, tensorizer or safetensors = 1",
    "Speed, fastest peer = 1",
    "CPU s",
    "GIL s",
    "Added MiB (over the tensors' size)",
    "Lag ms, p99 / worst",
]


@dataclass
class CaseResult:
    """Everything that was measured for one case."""

    name: str
    role: Role
    runs: list[dict[str, Any]] = field(default_factory=list)
    """The figures of each timed run, as `measure.measure` returns them."""
    lags_ms: list[float] = field(default_factory=list)
    """How late each tick was, over all the lag runs."""
    gil_seconds: list[float] = field(default_factory=list)
    """How long the GIL was held in each py-spy run."""
    failure: str | None = None
    """Why the case's last run gave no figures. Its earlier runs still count."""
    dropped: bool = False
    """True if the case is not repeated after the first round."""

    @property
    def median_seconds(self) -> float:
        return median(run["seconds"] for run in self.runs)

    @property
    def is_baseline(self) -> bool:
        """True for the cases of tensorizer and safetensors."""
        return self.role == "peer" and self.name.startswith(_BASELINE_LIBRARIES)

    @property
    def summaries(self) -> list[str]:
        return [run["summary"] for run in self.runs if run["summary"]]


def fastest(rows: list[CaseResult]) -> CaseResult | None:
    return min(rows, key=lambda row: row.median_seconds, default=None)


@dataclass
class ScenarioResult:
    """The results of one scenario, with a row for each case that ran."""

    name: str
    title: str
    rows: list[CaseResult]

    @property
    def peers(self) -> list[CaseResult]:
        """The peers that have finished at least one run."""
        return [row for row in self.rows if row.role == "peer" and row.runs]

    @property
    def baselines(self) -> list[CaseResult]:
        return [row for row in self.peers if row.is_baseline]

    def drop_slow_cases(self) -> None:
        """Mark the probes, and the peers that took over twice as long as their group's fastest.

        The cases of tensorizer and safetensors are compared only with each other, because they set
        a ratio of their own. Any other peer is compared with all the peers.
        """
        for row in self.rows:
            row.dropped = row.role == "probe"
        for row in self.peers:
            best = fastest(self.baselines if row.is_baseline else self.peers)
            assert best
            row.dropped = row.median_seconds > 2 * best.median_seconds

    def as_markdown(self) -> str:
        """Return a heading, a table of the timed cases, and a list of any text summaries."""
        lines = ["", f"### {self.title} (`{self.name}`)"]
        if timed := [row for row in self.rows if not row.summaries]:
            table = [_COLUMNS, ["---"] * len(_COLUMNS), *map(self._cells, timed)]
            lines += ["", *(f"| {' | '.join(cells)} |" for cells in table)]
        if listed := [f"- {row.name}: {text}" for row in self.rows for text in row.summaries]:
            lines += ["", *listed]
        return "\n".join(lines)

    def _cells(self, row: CaseResult) -> list[str]:
        if not row.runs:
            return [row.name, row.failure or "", *[""] * (len(_COLUMNS) - 2)]
        peers, lags = (fastest(self.baselines), fastest(self.peers)), row.lags_ms
        return [
            row.name,
            _time_cell(row),
            *(f"{peer.median_seconds / row.median_seconds:.2f}" if peer else "" for peer in peers),
            f"{median(run['cpu_seconds'] for run in row.runs):.2f}",
            f"{mean(row.gil_seconds):.2f}" if row.gil_seconds else "",
            _memory_cell(row),
            f"{lag.percentile(lags, 0.99):.1f} / {max(lags):.0f}" if lags else "",
        ]


def _time_cell(row: CaseResult) -> str:
    times = [run["seconds"] for run in row.runs]
    digits = 3 if row.median_seconds >= 0.01 else 5
    spread = "one run" if len(times) == 1 else f"{min(times):.{digits}f}-{max(times):.{digits}f}"
    cell = f"{row.median_seconds:.{digits}f} ({spread})"
    return f"{cell}, then {row.failure}" if row.failure else cell


def _memory_cell(row: CaseResult) -> str:
    peak_nbytes = max(run["peak_nbytes"] for run in row.runs)
    if tensors_nbytes := row.runs[0]["tensors_nbytes"]:
        return f"{peak_nbytes >> 20} ({peak_nbytes / tensors_nbytes:.2f})"
    return f"{peak_nbytes >> 20}"


def write_json(results: list[ScenarioResult], path: Path) -> None:
    path.write_text(json.dumps([asdict(result) for result in results]))


def read_json(path: Path) -> list[ScenarioResult]:
    return [
        ScenarioResult(saved["name"], saved["title"], [CaseResult(**row) for row in saved["rows"]])
        for saved in json.loads(path.read_text())
    ]
