"""With a raw key, against tensorizer's encryption, which needs libsodium."""

from typing import Any

from benchmarks import loaders, savers
from benchmarks.scenario import Contender, Params, Scenario
from benchmarks.workshop import KEY, write_encrypted_tensorizer


def _tensorizer(readers: int) -> Contender:
    def prepare(params: Params) -> Any:
        from tensorizer import DecryptionParams, TensorDeserializer

        path = f"{params['stem']}.encrypted.tensors"
        options = {"encryption": DecryptionParams.from_key(KEY), "num_readers": readers}
        return lambda: dict(TensorDeserializer(path, device="cpu", **options))

    return Contender(f"tensorizer, {readers} reader{'s' * (readers > 1)}", "peer", prepare)


SCENARIOS = [
    Scenario(
        "encrypted",
        "Load 1 GB from a cached, encrypted file",
        lambda shop: shop.files("1GB", "encrypted.aiot", "encrypted.tensors"),
        [loaders.ours("aiotensor", "encrypted.aiot", key=KEY), *map(_tensorizer, (1, 2, 4))],
    ),
    Scenario(
        "save-encrypted",
        "Save 1 GB durably, encrypted",
        lambda shop: shop.saving("1GB"),
        [
            savers.ours("aiotensor", "aiot", key=KEY),
            savers.then_fsync("tensorizer", "tensorizer", write_encrypted_tensorizer),
        ],
    ),
]
