"""Run benchmarks and print Markdown tables. Cases take turns, each run in a fresh process."""

import argparse
import compileall
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

from benchmarks.fixtures import MODELS, Fixtures
from benchmarks.results import write_json
from benchmarks.runner import Runner
from benchmarks.scenario import Scenario
from benchmarks.scenarios import GROUPS, SCENARIOS, SCENARIOS_BY_NAME
from harness import servers


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    names = f"{', '.join(SCENARIOS_BY_NAME)}; or a group: {', '.join(GROUPS)}"
    add("names", nargs="*", metavar="scenario", help=names)
    add("--rounds", type=int, default=5, help="timed runs of each case")
    add("--lag-runs", type=int, default=3, help="extra runs, for event loop lag")
    add("--gil-runs", type=int, default=0, help="extra runs, for GIL time")
    add("--time-limit", type=float, default=60, help="seconds after which a peer is stopped")
    add(
        "--drop-slow",
        action="store_true",
        help="repeat no probe, and no peer that took over twice as long as its group's fastest",
    )
    add("--json", type=Path, help="a file to save the results in, for `benchmarks.chart`")
    add("--chart", type=Path, help="an image file to draw the load times in")
    add("--only", default="", help="run only the cases with this in their name")
    add("--model", choices=MODELS, default="1GB", help="a model to use in place of the 1 GB one")
    add("--folder", help="a folder on the disk to measure; default: the temporary folder")
    add("--idle-servers", action="store_true", help="give servers only the spare CPU time")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(SCENARIOS_BY_NAME) - set(GROUPS):
        parser.error(f"no such scenario: {', '.join(unknown)}")
    return arguments


def _choose(names: list[str]) -> list[Scenario]:
    if not names:
        return [scenario for scenario in SCENARIOS if scenario.run_by_default]
    return [SCENARIOS_BY_NAME[member] for name in names for member in GROUPS.get(name, [name])]


def _compile_sources() -> None:
    """Write this checkout's bytecode, as installing a package does.

    Where PYTHONDONTWRITEBYTECODE is set, every run would otherwise compile aiotensor again, and a
    cold start would be timed on work that the installed peers are spared.
    """
    for package in ("aiotensor", "benchmarks", "harness"):
        compileall.compile_dir(Path(__file__).parent.parent / package, quiet=1)


def main() -> None:
    arguments = _parse_arguments()
    _compile_sources()
    servers.keep_clients_on_loopback()
    results, failed = [], []
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder, ExitStack() as cleanup:
        runner = Runner(
            Fixtures(Path(folder), cleanup, arguments.idle_servers, arguments.model),
            rounds=arguments.rounds,
            lag_runs=arguments.lag_runs,
            gil_runs=arguments.gil_runs,
            only=arguments.only,
            time_limit_seconds=arguments.time_limit,
            drop_slow=arguments.drop_slow,
        )
        for scenario in _choose(arguments.names):
            try:
                results.append(runner.run(scenario))
            except (subprocess.SubprocessError, OSError) as error:
                # A run failed, or the hub cannot be reached. The other scenarios can still run.
                print(f"{scenario.name}: {error}", file=sys.stderr)
                failed.append(scenario.name)
                continue
            print(results[-1].as_markdown(), flush=True)
            if arguments.json:  # saved each time, so that an interrupted command loses little
                write_json(results, arguments.json)
    if arguments.chart:
        from benchmarks import chart  # matplotlib is not needed otherwise

        chart.draw(results, arguments.chart)
    if failed:
        sys.exit(f"failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
