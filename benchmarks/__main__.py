"""Run benchmarks: contenders interleaved, each in a fresh process, and print Markdown tables."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from benchmarks import gil
from benchmarks.results import Entry, Result
from benchmarks.scenario import Params, Scenario
from benchmarks.scenarios import BY_NAME, SCENARIOS
from benchmarks.workshop import Workshop
from harness import servers


def run_once(
    scenario: Scenario, entry: Entry, params: Params, folder: Path, profile: Path | None = None
) -> dict[str, Any]:
    task = json.dumps([scenario.name, scenario.contenders.index(entry.contender), params])
    command = [sys.executable, "-m", "benchmarks.measure", task]
    output = subprocess.check_output(
        gil.sampling(command, profile) if profile else command,
        env=os.environ | params.get("environment", {}),
        timeout=600,
    )
    if written := list(folder.glob("output.*")):
        for path in written:
            path.unlink()
        os.sync()
    return json.loads([line for line in output.splitlines() if line.startswith(b"{")][-1])


def run(scenario: Scenario, shop: Workshop, arguments: argparse.Namespace) -> Result:
    params = scenario.set_up(shop) | {"ticking": False}
    entries = [Entry(one) for one in scenario.contenders if arguments.only in one.name]
    for number in range(min(arguments.rounds, scenario.most_rounds)):
        for entry in entries[:: -1 if number % 2 else 1]:
            entry.runs.append(run_once(scenario, entry, params, shop.folder))
    # The ticker and the sampler cost time that peers do not pay, so they have runs of their own.
    for entry in (entry for entry in entries if entry.contender.role == "ours"):
        for _ in range(min(arguments.lag_runs, scenario.most_rounds)):
            figures = run_once(scenario, entry, params | {"ticking": True}, shop.folder)
            entry.lateness += figures["lateness"]
        for _ in range(min(arguments.gil_runs, scenario.most_rounds)):
            run_once(scenario, entry, params, shop.folder, shop.folder / "profile")
            entry.gil_seconds.append(gil.seconds_held(shop.folder / "profile"))
    return Result(scenario, entries)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="scenario", help=", ".join(BY_NAME))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--lag-runs", type=int, default=3, help="further runs, for loop lag")
    parser.add_argument("--gil-runs", type=int, default=0, help="further runs, under py-spy")
    parser.add_argument("--chart", help="an image file to draw the load times in")
    parser.add_argument("--only", default="", help="just the contenders with this in their name")
    parser.add_argument("--folder", help="on the disk to measure; default: the temporary folder")
    parser.add_argument(
        "--idle-servers", action="store_true", help="servers get only the CPU time left over"
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(BY_NAME):
        parser.error(f"no such scenario: {', '.join(unknown)}")
    chosen = [BY_NAME[name] for name in arguments.names] or [s for s in SCENARIOS if s.by_default]
    servers.keep_clients_on_loopback()
    results, failed = [], []
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder, ExitStack() as cleanup:
        shop = Workshop(Path(folder), cleanup, arguments.idle_servers)
        for scenario in chosen:
            try:
                results.append(run(scenario, shop, arguments))
                print(results[-1].as_markdown(), flush=True)
            except subprocess.SubprocessError:  # it has printed why, and the others can still run
                failed.append(scenario.name)
    if arguments.chart:
        from benchmarks import chart  # matplotlib is not needed otherwise

        chart.draw(results, arguments.chart)
    if failed:
        sys.exit(f"failed: {', '.join(failed)}")


main()
