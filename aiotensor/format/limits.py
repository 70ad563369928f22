"""Upper limits on the sizes and counts that a checkpoint may claim.

They keep a damaged or malicious file from exhausting memory or time. Saving applies the same
limits as loading, so that a checkpoint that was saved can also be loaded.
"""

from aiotensor.core.errors import LimitError

# The size of a native index, a zip directory, a TVM file's names or a field read by a `Cursor`.
INDEX_NBYTES = 256 << 20
# The size of a safetensors header or a shard index. The safetensors package has the same limit.
JSON_NBYTES = 100_000_000

# The size of a PyTorch file's pickle.
PICKLE_NBYTES = 256 << 20
# The number of opcodes in a file's pickles. A tensor takes about 30.
PICKLE_STEPS = 5_000_000
# How many times larger a deflated pickle may become when it is inflated.
PICKLE_INFLATION = 100
# The number of fields of a structured NumPy dtype in a pickle, at all levels together.
DTYPE_FIELDS = 1000
# The number of members of a tar archive. torch writes four, each with an extended header.
TAR_MEMBERS = 100
# The size of an extended tar header, and of the pickle that describes one storage or tensor there.
TAR_RECORD_NBYTES = 4096

# The number of tensors in a checkpoint.
TENSORS = 2_000_000
# The total length of all flat names. They can be far larger than the index, because a key is
# repeated in the name of every leaf below it.
NAME_CHARS = 256 << 20
# How deeply dicts, lists and tuples may be nested.
NESTING = 100
# The size of an integer that is a dict key.
KEY_BITS = 1024
# The number of values and characters in a tuple that is a dict key in a pickle.
KEY_LENGTH = 100_000
# The number of keys in one dict or set that repeat another key's hash. A malicious file can choose
# tuples or huge integers whose hashes collide, which makes building the dict quadratic.
COLLIDING_KEYS = 2000

# The number of dimensions of a tensor.
RANK = 64
# The size of one tensor, and each of its lengths and strides: the largest signed 64-bit integer.
TENSOR_NBYTES = (1 << 63) - 1
# The chunk size that a native or safetensors file may declare.
CHUNK_NBYTES = 64 << 20
# The number of shards or data files that a checkpoint refers to.
SHARDS = 10_000
# The number of dimensions along which a tensor is split into tiles. Checking that the tiles cover
# the tensor takes time that is exponential in this number.
SPLIT_AXES = 4

# The number of companion files, and their total size. Calls hold them in memory.
FILES = 1000
FILES_NBYTES = 1 << 30
# The length of a companion file's relative path, and of each name in it, in UTF-8.
PATH_NBYTES = 512
FILE_NAME_NBYTES = 255

# The number of files that a delta is built on: the deltas before it, and one full checkpoint.
BASES = 100
# How many times larger a chunk may become when it is decompressed. A writer pads it to this.
CHUNK_INFLATION = 1024

# The bytes that one call reads. A server can claim any size, and planning the reads must end.
READ_NBYTES = 4 << 40
# The bytes that one load allocates beyond what is stored: for meta tensors, broadcasts and
# overlapping views.
DATALESS_NBYTES = 16 << 30

# The size of an encrypted file's key block.
KEY_BLOCK_NBYTES = 1 << 20
# The number of key slots in a file, and so the number of keys that it can be saved with.
KEY_SLOTS = 16
# The memory that Argon2 uses to derive a key from a passphrase, for one key slot.
ARGON2_NBYTES = 1 << 30
# Argon2's memory multiplied by its passes, summed over all key slots of a file.
ARGON2_WORK_NBYTES = 4 << 30
# Argon2's passes (iterations), for one key slot.
ARGON2_PASSES = 256
# Argon2's lanes (degree of parallelism), for one key slot.
ARGON2_LANES = 64


def min_compressed_nbytes(nbytes: int) -> int:
    return -(-nbytes // CHUNK_INFLATION)


def check(what: str, found: int, limit: int) -> None:
    """Raise `LimitError` if `found` exceeds `limit`. `what` is the subject of the message."""
    if found > limit:
        raise LimitError(f"{what} is {found:,}, over the limit of {limit:,}")
