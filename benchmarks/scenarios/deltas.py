"""Deltas, compression and signatures, on a real model before and after one real training step."""

import os
import secrets
import statistics
import time
from typing import Any

import torch
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

import aiotensor
from benchmarks.fixtures import KEY, REAL_MODEL, Fixtures
from benchmarks.loaders import import_aiotensor
from benchmarks.scenario import Case, Params, Role, Scenario, TimedCall
from harness import capped_link, models
from harness.stores import BUCKET

_LINK_BYTES_PER_SECOND = 100e6
_SIGNER = Ed25519PrivateKey.from_private_bytes(KEY)
_PROSE = (
    "The river had risen in the night, and by morning the lower field lay under a sheet of brown "
    "water. The farmer walked along the bank with his dog, counting the fence posts that still "
    "stood above the flood. He would have to move the sheep to the hill before noon, and then "
    "write to his brother in town to ask for hay, because most of the winter's store was wet."
)


def _weights_around_a_step() -> tuple[dict[str, torch.Tensor], dict[str, torch.Tensor]]:
    """Return the bfloat16 casts of float32 weights, before and after one step of AdamW."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(REAL_MODEL, dtype=torch.float32)
    tokens = AutoTokenizer.from_pretrained(REAL_MODEL)(_PROSE, return_tensors="pt").input_ids
    old = {name: weight.detach().bfloat16() for name, weight in model.named_parameters()}
    model(tokens[:, :64], labels=tokens[:, :64]).loss.backward()
    torch.optim.AdamW(model.parameters(), lr=1e-5).step()
    return old, {name: weight.detach().bfloat16() for name, weight in model.named_parameters()}


def _setup(fixtures: Fixtures) -> Params:
    old, new = _weights_around_a_step()
    folder, minio = fixtures.scratch("deltas"), fixtures.minio
    saves: dict[str, dict[str, Any]] = {
        "new": {},
        "compressed": {"compress": True},
        "signed": {"sign": _SIGNER},
        "delta": {"base": folder / "old.aiot"},
    }
    aiotensor.sync.save(old, folder / "old.aiot")
    for name, options in saves.items():
        aiotensor.sync.save(new, folder / f"{name}.aiot", **options)
    for name in ("new.aiot", "compressed.aiot"):
        minio.client.put_object(Bucket=BUCKET, Key=name, Body=(folder / name).read_bytes())
    os.sync()
    proxy = capped_link.capping_proxy(minio.port, _LINK_BYTES_PER_SECOND, fixtures.scratch("link"))
    changed = sum(int((old[name] != tensor).sum()) for name, tensor in new.items())
    return {
        "folder": str(folder),
        "nbytes": sum(tensor.nbytes for tensor in new.values()),
        "changed": changed / sum(tensor.numel() for tensor in new.values()),
        "fingerprint": models.fingerprint(new),
        "cached_paths": list(map(str, folder.iterdir())),
        "drivers": ["s3"],
        "environment": {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{fixtures.start(proxy)}"},
    }


def _state(params: Params, name: str) -> dict[str, torch.Tensor]:
    return aiotensor.sync.load(f"{params['folder']}/{name}.aiot")


def _sizes(params: Params) -> TimedCall:
    delta, compressed = (
        os.path.getsize(f"{params['folder']}/{name}.aiot") / params["nbytes"]
        for name in ("delta", "compressed")
    )
    return lambda: (
        f"{params['changed']:.2%} of the values changed; of the model's size, the delta has "
        f"{delta:.2%} and the compressed file has {compressed:.2%}"
    )


def _swap(name: str, role: Role, *, is_secure: bool = False, **options: Any) -> Case:
    """Time the last of four steps, so that every buffer and connection has been used before."""

    def prepare(params: Params) -> TimedCall:
        import_aiotensor(params)
        states = [_state(params, "old"), _state(params, "new")]
        served = models.as_module(_state(params, "old"))
        folder = f"s3://{BUCKET}/{secrets.token_hex(4)}"
        keys = {"key": KEY, "sign": _SIGNER, "trust": _SIGNER.public_key()} if is_secure else {}

        async def run() -> float:
            async with (
                aiotensor.CheckpointManager(folder, **keys, **options) as trainer,
                aiotensor.CheckpointManager(folder, **keys) as worker,
            ):
                for step in range(4):
                    start = time.perf_counter()
                    await trainer.save(states[step % 2], step)
                    await trainer.wait()
                    await worker.load_into(served)
                    seconds = time.perf_counter() - start
                for step in reversed(await trainer.steps()):
                    await trainer.delete(step)
            if models.fingerprint(served.state_dict()) != params["fingerprint"]:
                raise SystemExit("the worker does not hold the trainer's weights")
            return seconds

        return run

    return Case(name, role, prepare)


def _into(name: str, role: Role, file: str, **options: Any) -> Case:
    def prepare(params: Params) -> TimedCall:
        import_aiotensor(params)
        module = models.as_module(_state(params, "old"))

        async def run() -> dict[str, torch.Tensor]:
            await aiotensor.load_into(module, f"{params['folder']}/{file}", atomic=True, **options)
            return dict(module.state_dict())

        return run

    return Case(name, role, prepare)


def _load(name: str, role: Role, url: str) -> Case:
    def prepare(params: Params) -> TimedCall:
        import_aiotensor(params)
        aiotensor.sync.exists(f"s3://{BUCKET}/none")  # the first S3 call sets botocore up
        return lambda: aiotensor.load(url.format(**params))

    return Case(name, role, prepare)


def _trust(params: Params) -> TimedCall:
    path = f"{params['folder']}/signed.aiot"
    unsigned = aiotensor.sync.convert(f"{params['folder']}/new.aiot", path + "2", checksum="blake3")
    calls = [(unsigned.url, {"expect": unsigned.digest}), (path, {"trust": _SIGNER.public_key()})]

    async def run() -> str:
        times: list[list[float]] = [[], []]
        async with aiotensor.Client() as client:
            for _ in range(200):
                for seconds, (url, options) in zip(times, calls, strict=True):
                    start = time.perf_counter()
                    async with aiotensor.open(url, client=client, **options):
                        seconds.append(time.perf_counter() - start)
        expect, trust = (1000 * statistics.median(seconds) for seconds in times)
        return f"opening takes {expect:.2f} ms with expect, and {trust:.2f} ms with trust"

    return run


def _scenario(name: str, title: str, cases: list[Case], **options: Any) -> Scenario:
    return Scenario(name, title, _setup, cases, run_by_default=False, **options)


SCENARIOS = [
    _scenario(
        "delta-size",
        "The size of SmolLM2 as a delta, and compressed",
        [Case("aiotensor", "reference", _sizes)],
        max_rounds=1,
    ),
    _scenario(
        "delta-swap",
        "From a trainer's save to a worker's swap, through MinIO at 100 MB/s in all",
        [
            _swap("a delta", "reference", full_every=20),
            _swap("a delta, encrypted and signed", "reference", is_secure=True, full_every=20),
            _swap("a full save and load", "peer"),
        ],
    ),
    _scenario(
        "patch",
        "An atomic swap of SmolLM2 from cached files",
        [
            _into("patching the delta in", "ours", "delta.aiot", patch=True),
            _into("loading the delta and its base", "reference", "delta.aiot"),
            _into("loading a full checkpoint", "peer", "new.aiot"),
        ],
    ),
    _scenario(
        "compressed",
        "Loading SmolLM2 from MinIO at 100 MB/s in all",
        [
            _load("compressed", "ours", f"s3://{BUCKET}/compressed.aiot"),
            _load("uncompressed", "peer", f"s3://{BUCKET}/new.aiot"),
        ],
    ),
    _scenario(
        "compressed-file",
        "Loading SmolLM2 from a cached file",
        [
            _load("compressed", "ours", "{folder}/compressed.aiot"),
            _load("uncompressed", "peer", "{folder}/new.aiot"),
        ],
    ),
    _scenario(
        "trust",
        "What checking a signature adds to opening SmolLM2",
        [Case("aiotensor", "reference", _trust)],
        max_rounds=1,
    ),
]
