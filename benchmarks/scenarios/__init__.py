"""Every benchmark scenario. Each module lists its own in `SCENARIOS`, and this file adds the busy
variants.

- `local`: loading and saving local files.
- `remote`: nginx, MinIO and Redis.
- `encrypted`: loading and saving with a key.
- `cold_start`: a whole program, imports included.
- `tiny`: the fixed cost of a call.
- `serving`: `load_into`, memory mapping and streaming.
- `formats`: other projects' file formats, `convert` and `inspect`.
- `sharing`: the cache, and ranks that share one download.
- `cancelling`: how soon a cancelled load returns.
- `whole_model`: from a bucket to the first token of a transformers model.
- `training`: how long a checkpoint stops training.
- `deltas`: deltas, compression and signatures.
- `gpu`: loading to a GPU and saving from one.

These modules may import aiotensor, `harness`, and the cases and fixtures in `benchmarks`.
"""

from benchmarks.scenarios import (
    cancelling,
    cold_start,
    deltas,
    encrypted,
    formats,
    gpu,
    local,
    remote,
    serving,
    sharing,
    tiny,
    training,
    whole_model,
)

_MODULES = (
    *(local, remote, encrypted, cold_start, tiny, serving, formats, sharing, cancelling),
    *(whole_model, training, deltas, gpu),
)
_LOADS = [
    *("file", "cold", "encrypted", "small", "real", "cold-start", "tiny"),
    *("http", "capped", "uneven", "latency", "https", "s3", "s3-tls", "redis"),
]
_SAVES = ["save", "save-s3-tls"]

GROUPS = {
    "loads": [name + suffix for name in _LOADS for suffix in ("", "-busy")],
    "saves": [name + suffix for name in _SAVES for suffix in ("", "-busy")],
}
"""Names that stand for several scenarios on the command line."""
# Importing torch releases the GIL thousands of times, so each run beside a busy thread may be long.
GROUPS["loads"].remove("cold-start-busy")

_IDLE = [scenario for module in _MODULES for scenario in module.SCENARIOS]
_BUSY = [
    scenario.busy_variant() for scenario in _IDLE if scenario.name in _LOADS + _SAVES + ["patch"]
]
SCENARIOS = _IDLE + _BUSY
SCENARIOS_BY_NAME = {scenario.name: scenario for scenario in SCENARIOS}
