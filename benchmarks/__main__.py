"""Run benchmarks and print Markdown tables. Cases take turns, each run in a fresh process."""

import argparse
import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from benchmarks import launch
from benchmarks.fixtures import Fixtures
from benchmarks.results import CaseResult, ScenarioResult
from benchmarks.scenario import Case, Params, Scenario
from benchmarks.scenarios import SCENARIOS, SCENARIOS_BY_NAME
from harness import servers


def run_once(
    scenario: Scenario, case: Case, params: Params, folder: Path, gil_profile: Path | None = None
) -> dict[str, Any]:
    """Run one case once, delete any files that it saved in `folder`, and return its figures."""
    figures = launch.run_case(scenario.name, scenario.cases.index(case), params, gil_profile)
    if written := list(folder.glob("output.*")):
        for path in written:
            path.unlink()
        os.sync()
    return figures


def run_scenario(
    scenario: Scenario, fixtures: Fixtures, arguments: argparse.Namespace
) -> ScenarioResult:
    """Do a scenario's timed runs, and then the lag and GIL runs of its aiotensor cases."""
    params = scenario.setup(fixtures) | {"measure_lag": False}
    folder = fixtures.folder
    rows = [CaseResult(case) for case in scenario.cases if arguments.only in case.name]
    for round_number in range(min(arguments.rounds, scenario.max_rounds)):
        # The order alternates, so that a drift in the machine's speed favours no case.
        ordered = rows[::-1] if round_number % 2 else rows
        for row in ordered:
            row.runs.append(run_once(scenario, row.case, params, folder))

    # The lag ticker and py-spy cost time that peers do not pay, so they get separate runs.
    for row in rows:
        if row.case.role != "ours":
            continue
        for _ in range(min(arguments.lag_runs, scenario.max_rounds)):
            figures = run_once(scenario, row.case, params | {"measure_lag": True}, folder)
            row.lags_ms += figures["lags_ms"]
        for _ in range(min(arguments.gil_runs, scenario.max_rounds)):
            run_once(scenario, row.case, params, folder, gil_profile=folder / "profile")
            row.gil_seconds.append(launch.gil_seconds(folder / "profile"))
    return ScenarioResult(scenario, rows)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="scenario", help=", ".join(SCENARIOS_BY_NAME))
    parser.add_argument("--rounds", type=int, default=5, help="timed runs of each case")
    parser.add_argument("--lag-runs", type=int, default=3, help="extra runs, for event loop lag")
    parser.add_argument("--gil-runs", type=int, default=0, help="extra runs, for GIL time")
    parser.add_argument("--chart", help="an image file to draw the load times in")
    parser.add_argument("--only", default="", help="run only the cases with this in their name")
    parser.add_argument(
        "--folder", help="a folder on the disk to measure; default: the temporary folder"
    )
    parser.add_argument(
        "--idle-servers", action="store_true", help="give servers only the spare CPU time"
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(SCENARIOS_BY_NAME):
        parser.error(f"no such scenario: {', '.join(unknown)}")
    chosen = [SCENARIOS_BY_NAME[name] for name in arguments.names]
    if not chosen:
        chosen = [scenario for scenario in SCENARIOS if scenario.run_by_default]
    servers.keep_clients_on_loopback()
    results, failed = [], []
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder, ExitStack() as cleanup:
        fixtures = Fixtures(Path(folder), cleanup, arguments.idle_servers)
        for scenario in chosen:
            try:
                results.append(run_scenario(scenario, fixtures, arguments))
                print(results[-1].as_markdown(), flush=True)
            except subprocess.SubprocessError:
                # The run's process has printed its error. The other scenarios can still run.
                failed.append(scenario.name)
    if arguments.chart:
        from benchmarks import chart  # matplotlib is not needed otherwise

        chart.draw(results, arguments.chart)
    if failed:
        sys.exit(f"failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
