"""Run benchmarks: contenders interleaved, each in a fresh process, and print Markdown tables."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.scenario import Params, Scenario
from benchmarks.scenarios import BY_NAME, SCENARIOS
from benchmarks.workshop import Workshop
from harness import lag, servers

Runs = list[dict[str, Any]]


def run_once(scenario: Scenario, number: int, params: Params, folder: Path) -> dict[str, Any]:
    command = [sys.executable, "-m", "benchmarks.measure"]
    command.append(json.dumps([scenario.name, number, params]))
    environment = os.environ | params.get("environment", {})
    output = subprocess.check_output(command, env=environment, timeout=600)
    if written := list(folder.glob("output.*")):
        for path in written:
            path.unlink()
        os.sync()
    figures: dict[str, Any] = json.loads(output.splitlines()[-1])
    return figures


def run(scenario: Scenario, shop: Workshop, arguments: argparse.Namespace) -> dict[int, Runs]:
    params = scenario.set_up(shop)
    runs: dict[int, Runs] = {
        number: []
        for number, entrant in enumerate(scenario.contenders)
        if arguments.only in entrant.name
    }
    for round_number in range(min(arguments.rounds, scenario.most_rounds)):
        for number in list(runs)[:: -1 if round_number % 2 else 1]:
            runs[number].append(run_once(scenario, number, params | {"cold": False}, shop.folder))
    # The ticker costs time that peers do not pay, so lag has runs of its own.
    for number in runs:
        for _ in range(
            min(arguments.cold_runs, scenario.most_rounds)
            if scenario.contenders[number].role == "ours"
            else 0
        ):
            cold = run_once(scenario, number, params | {"cold": True}, shop.folder)
            runs[number][0]["lateness"] += cold["lateness"]
    return runs


def report(scenario: Scenario, runs: dict[int, Runs]) -> None:
    seconds = {number: [run["seconds"] for run in own] for number, own in runs.items()}
    peers = [median(seconds[n]) for n in runs if scenario.contenders[n].role == "peer"]
    print(f"\n### {scenario.title} (`{scenario.name}`)\n")
    if findings := {n: own[0]["finding"] for n, own in runs.items() if own[0]["finding"]}:
        return print(
            *(f"- {scenario.contenders[n].name}: {text}" for n, text in findings.items()), sep="\n"
        )
    print("| | Seconds (range) | Speed, best peer = 1 | CPU s | Added MiB | Lag ms, p99 / worst |")
    print("|---|---|---|---|---|---|")
    for number, own in runs.items():
        times = seconds[number]
        late = [tick for run in own for tick in run["lateness"]]
        cells = [
            scenario.contenders[number].name,
            f"{median(times):.3f} ({min(times):.3f}-{max(times):.3f})",
            f"{min(peers) / median(times):.2f}" if peers else "",
            f"{median(run['cpu_seconds'] for run in own):.2f}",
            f"{max(run['peak_nbytes'] for run in own) >> 20}",
            f"{lag.percentile(late, 0.99):.1f} / {max(late):.0f}" if late else "",
        ]
        print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="scenario", help=", ".join(BY_NAME))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--cold-runs", type=int, default=3, help="further runs, for loop lag")
    parser.add_argument("--only", default="", help="just the contenders with this in their name")
    parser.add_argument("--folder", help="on the disk to measure; default: the temporary folder")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(BY_NAME):
        parser.error(f"no such scenario: {', '.join(unknown)}")
    chosen = [BY_NAME[name] for name in arguments.names] or [s for s in SCENARIOS if s.by_default]
    servers.keep_clients_on_loopback()
    failed = []
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder, ExitStack() as cleanup:
        shop = Workshop(Path(folder), cleanup)
        for scenario in chosen:
            try:
                report(scenario, run(scenario, shop, arguments))
            except subprocess.SubprocessError:  # it has printed why, and the others can still run
                failed.append(scenario.name)
    if failed:
        sys.exit(f"failed: {', '.join(failed)}")


main()
