"""What a checkpoint may claim. Reading and writing share these, so what is saved will load."""

from aiotensor.core.errors import LimitError

INDEX_NBYTES = 256 << 20
JSON_NBYTES = 100_000_000  # as in the safetensors package
PICKLE_NBYTES = 256 << 20
PICKLE_STEPS = 5_000_000
PICKLE_INFLATION = 100
ODD_KEYS = 2000  # of one dict: tuples and huge integers can be given equal hashes
TENSORS = 2_000_000
NAME_CHARS = 256 << 20  # of all flat names together: nesting repeats a key in every name below
NESTING = 100
KEY_BITS = 1024
RANK = 64
TENSOR_NBYTES = (1 << 63) - 1
CHUNK_NBYTES = 64 << 20
SHARDS = 10_000
SPLIT_AXES = 4
READ_NBYTES = 4 << 40  # by one call: planning for what a server merely claims must end
KEY_BLOCK_NBYTES = 1 << 20
KEY_SLOTS = 16
ARGON2_NBYTES = 1 << 30
ARGON2_WORK_NBYTES = 4 << 30  # memory times passes, over all slots of a file
ARGON2_PASSES = 256
ARGON2_LANES = 64
DATALESS_NBYTES = 16 << 30  # zeros allocated by one load for tensors stored without data


def check(what: str, found: int, limit: int) -> None:
    if found > limit:
        raise LimitError(f"{what} is {found:,}, over the limit of {limit:,}")
