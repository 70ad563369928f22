"""Every benchmark scenario. Each module lists its own in `SCENARIOS`.

- `local`: loading and saving local files.
- `remote`: nginx, MinIO and Redis.
- `encrypted`: loading and saving with a key.
- `serving`: `load_into`, memory mapping and streaming.
- `formats`: other projects' file formats, `convert` and `inspect`.
- `sharing`: the cache, and ranks that share one download.
- `cancelling`: how soon a cancelled load returns.
- `gpu`: loading to a GPU and saving from one.

These modules may import aiotensor, `harness`, and the cases and fixtures in `benchmarks`.
"""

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
SCENARIOS_BY_NAME = {scenario.name: scenario for scenario in SCENARIOS}
