"""Loads and saves with a raw key, compared with tensorizer's encryption (it needs libsodium)."""

from benchmarks import loaders, savers
from benchmarks.fixtures import KEY, write_encrypted_tensorizer
from benchmarks.scenario import Case, Params, Scenario, TimedCall


def _tensorizer(readers: int) -> Case:
    def prepare(params: Params) -> TimedCall:
        from tensorizer import DecryptionParams, TensorDeserializer

        path = f"{params['stem']}.encrypted.tensors"
        options = {"encryption": DecryptionParams.from_key(KEY), "num_readers": readers}
        return lambda: dict(TensorDeserializer(path, device="cpu", **options))

    return Case(loaders.tensorizer_case_name(readers), "peer", prepare, "encrypted.tensors")


SCENARIOS = [
    Scenario(
        "encrypted",
        "Load 1 GB from a cached, encrypted file",
        lambda fixtures: fixtures.files("1GB", "encrypted.aiot", "encrypted.tensors"),
        [
            loaders.aiotensor_load("aiotensor", "encrypted.aiot", key=KEY),
            *map(_tensorizer, (1, 2, 4)),
        ],
    ),
    Scenario(
        "save-encrypted",
        "Save 1 GB durably, encrypted",
        lambda fixtures: fixtures.save_params("1GB"),
        [
            savers.aiotensor_save("aiotensor", "aiot", key=KEY),
            savers.with_fsync("tensorizer", "tensorizer", write_encrypted_tensorizer),
        ],
    ),
]
