"""Runs the cases of one scenario in turns, and collects their figures."""

import os
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks import launch
from benchmarks.fixtures import Fixtures
from benchmarks.results import CaseResult, ScenarioResult
from benchmarks.scenario import Params, Scenario


@dataclass(frozen=True)
class Runner:
    """Runs scenarios. The fields after `fixtures` are the command line's options."""

    fixtures: Fixtures
    rounds: int
    lag_runs: int
    gil_runs: int
    only: str
    time_limit_seconds: float
    drop_slow: bool

    def run(self, scenario: Scenario) -> ScenarioResult:
        """Do a scenario's timed runs, and then the lag and GIL runs of its aiotensor cases.

        Raises `subprocess.SubprocessError` if a case fails that is neither a peer nor a probe.
        """
        params = self.fixtures.set_up(scenario) | {"measure_lag": False, "busy": scenario.busy}
        rows = [
            CaseResult(case.name, case.role) for case in scenario.cases if self.only in case.name
        ]
        result = ScenarioResult(scenario.name, scenario.title, rows)
        for round_number in range(min(self.rounds, scenario.max_rounds)):
            # The order alternates, so that a drift in the machine's speed favours no case.
            for row in rows[::-1] if round_number % 2 else rows:
                if not row.failure and not row.dropped:
                    self._add_timed_run(scenario, row, params)
            if self.drop_slow and round_number == 0:
                result.drop_slow_cases()
        for row in rows:
            if row.role == "ours":
                self._add_lag_and_gil_runs(scenario, row, params)
        return result

    def _add_timed_run(self, scenario: Scenario, row: CaseResult, params: Params) -> None:
        if row.role not in ("peer", "probe"):
            row.runs.append(self._run_once(scenario, row, params))
            return
        try:
            limited = params | {"time_limit_seconds": self.time_limit_seconds}
            row.runs.append(self._run_once(scenario, row, limited))
        except subprocess.TimeoutExpired:
            row.failure = f"over {self.time_limit_seconds:g} s"
        except subprocess.SubprocessError:
            row.failure = "failed"  # the run's process has printed its error

    def _add_lag_and_gil_runs(self, scenario: Scenario, row: CaseResult, params: Params) -> None:
        # The lag ticker and py-spy cost time that peers do not pay, so they get separate runs.
        for _ in range(min(self.lag_runs, scenario.max_rounds)):
            row.lags_ms += self._run_once(scenario, row, params | {"measure_lag": True})["lags_ms"]
        profile = self.fixtures.folder / "profile"
        for _ in range(min(self.gil_runs, scenario.max_rounds)):
            self._run_once(scenario, row, params, profile)
            row.gil_seconds.append(launch.gil_seconds(profile))

    def _run_once(
        self, scenario: Scenario, row: CaseResult, params: Params, gil_profile: Path | None = None
    ) -> dict[str, Any]:
        """Run one case once, delete any files that it saved, and return its figures."""
        case_index = [case.name for case in scenario.cases].index(row.name)
        try:
            return launch.run_case(scenario.name, case_index, params, gil_profile)
        finally:
            if written := list(self.fixtures.folder.glob("output.*")):
                for path in written:
                    path.unlink()
                os.sync()
