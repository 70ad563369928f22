"""Every benchmark, and who takes part in it."""

from benchmarks.scenarios import (
    cancelling,
    encrypted,
    formats,
    gpu,
    local,
    remote,
    serving,
    sharing,
)

SCENARIOS = [
    scenario
    for group in (local, remote, encrypted, serving, formats, sharing, cancelling, gpu)
    for scenario in group.SCENARIOS
]
BY_NAME = {scenario.name: scenario for scenario in SCENARIOS}
