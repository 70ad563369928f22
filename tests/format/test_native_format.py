"""The `.aiot` format against its specification and golden files, and with damaged content."""

import io
import math
import struct

import blake3
import msgspec
import pytest
import torch
import xxhash
from hypothesis import given
from hypothesis import strategies as st

import aiotensor
from aiotensor import FormatError, IntegrityError, LimitError
from tests import golden
from tests.support.compare import assert_same, raw
from tests.support.forge import index_of, saved, with_index
from tests.support.samples import MIB, blocks, flipped, model, noise

URL = "test://model"


def small_file():
    return saved({"a": noise(70), "n": [1, "x"], "b": noise(3, torch.float32)}, metadata={"k": "v"})


@pytest.mark.parametrize("name", ["v1.aiot", "v1_small_chunks.aiot"])
async def test_golden_files_load(name):
    loaded = await aiotensor.load(golden.FOLDER / name, verify="required")
    assert_same(loaded, golden.checkpoint())
    assert loaded["model"]["head"] is loaded["model"]["embed"]
    assert loaded["model"]._metadata == {"": {"version": 1}}


@pytest.mark.filterwarnings("ignore:saved .meta. without data:aiotensor.AiotensorWarning")
def test_saving_reproduces_the_golden_bytes():
    state = golden.checkpoint() | {"meta": torch.empty(2, 2, device="meta")}
    assert saved(state, metadata={"b": "2", "a": "1"}) == (golden.FOLDER / "v1.aiot").read_bytes()


def test_a_reader_written_from_the_specification():
    state = model()
    file = saved(state)
    assert file[:16] == b"\x89AIOT\r\n\x1a" + struct.pack("<Q", 1)
    offset, nbytes, keys_nbytes, index_hash, _ = struct.unpack("<QQQ32s8s", file[-64:])
    assert (keys_nbytes, blake3.blake3(file[offset : offset + nbytes]).digest()) == (0, index_hash)
    index = msgspec.msgpack.decode(file[offset : offset + nbytes])
    assert index["tree"] == ["dict", list(state), [["tensor", n] for n in range(len(state))]]
    digests = b""
    for (_, shape, start, _), tensor in zip(index["tensors"], state.values(), strict=True):
        data = file[start : start + 4 * math.prod(shape)]
        assert data == raw(tensor)
        assert start % (4096 if len(data) >= 256 << 10 else 64) == 0
        for at in range(0, len(data), index["chunk_nbytes"]):
            digests += xxhash.xxh3_128(data[at : at + index["chunk_nbytes"]]).digest()
    assert digests == index["checksums"]


async def test_every_bit_flip_and_truncation_is_an_error(store, small_chunks):
    file = small_file()
    damaged = [flipped(file, at, bit) for at in range(len(file)) for bit in range(8)]
    damaged += [file[:length] for length in range(len(file))] + [file + b"\0"]
    async with aiotensor.Client() as client:
        for content in damaged:
            store.objects[URL] = content
            with pytest.raises((FormatError, IntegrityError), match=URL):
                await aiotensor.load(URL, client=client)


@pytest.mark.parametrize("position", [4096, 5 * MIB, 4096 + 9 * MIB + 99, 4096 + 9 * MIB + 101])
async def test_damage_to_a_large_tensor_names_it(path, position):
    path.write_bytes(flipped(saved(model()), position))
    for call in (aiotensor.load, aiotensor.verify):
        with pytest.raises(IntegrityError, match=r"model\.aiot.*'embed'"):
            await call(path)
    assert list(await aiotensor.load(path, select="layers.*")) == ["layers.0", "layers.1"]
    assert list(await aiotensor.load(path, verify=False)) == list(model())


async def test_a_stream_yields_no_damaged_tensor(path):
    state = blocks(40)
    path.write_bytes(flipped(saved(state), 30 * MIB + 5000))
    async with aiotensor.open(path) as checkpoint:
        with pytest.raises(IntegrityError, match=r"block\.30"):
            async for name, tensor in checkpoint.stream():
                assert torch.equal(tensor, state[name])


def nested(depth):
    """Return an index node of `depth` nested lists."""
    node = None
    for _ in range(depth):
        node = ["list", [node]]
    return node


def one_tensor(dtype, shape, offset=64, kind="tensor"):
    """Return index members that list a single tensor."""
    return {"tensors": [[dtype, shape, offset, kind]]}


@pytest.mark.parametrize(
    ("members", "error", "cause"),
    [
        ({"requires": ["time-travel"], "tensors": 5}, FormatError, "time-travel"),
        ({"checksum": "md5"}, FormatError, "md5"),
        ({"checksums": b""}, FormatError, "one checksum per chunk"),
        ({"chunk_nbytes": 0}, FormatError, "chunk size"),
        ({"chunk_nbytes": 2**40}, LimitError, "chunk size"),
        (one_tensor("float128", [4]), FormatError, "float128"),
        (one_tensor("uint8", [2**40]), FormatError, "overlap"),
        (one_tensor("uint8", [-4]), FormatError, "shape"),
        (one_tensor("uint8", [2**62, 2**62]), LimitError, "size"),
        (one_tensor("uint8", [0, 2**62, 2**62]), LimitError, "size"),
        (one_tensor("uint8", [1] * 100), LimitError, "rank"),
        (one_tensor("uint8", [4], offset=-8), FormatError, "start after the header"),
        (one_tensor("bits16", [2], kind="ndarray"), FormatError, "NumPy"),
        (one_tensor("uint8", [2**50], None) | {"checksums": b""}, LimitError, "without data"),
        ({"tree": ["tensor", 1]}, FormatError, "malformed"),
        ({"tree": ["tensor", -1]}, FormatError, "malformed"),
        ({"tree": ["exec", "print()"]}, FormatError, "malformed"),
        ({"tree": ["dict", ["a", "a"], [1, 2]]}, FormatError, "repeat"),
        ({"tree": ["dict", [["list", []]], [1]]}, FormatError, "key"),
        ({"tree": nested(101)}, LimitError, "nesting"),
        ({"tree": ["dict", ["k" * MIB], [["list", [0] * 1000]]]}, LimitError, "names"),
    ],
)
async def test_invalid_indexes_are_refused(members, error, cause):
    file = with_index(saved({"a": torch.zeros(4, dtype=torch.uint8)}), **members)
    with pytest.raises(error, match=cause):
        await aiotensor.load(io.BytesIO(file))


@pytest.mark.parametrize(
    "value",
    [b"\x91" * 100_000, b"\xdd\xff\xff\xff\xff", b"\xdf\xff\xff\xff\xff", b"\xc6\xff\xff\xff\xff"],
    ids=["deep", "long array", "large map", "long bytes"],
)
async def test_msgpack_with_huge_lengths_or_depth_is_refused(value):
    with pytest.raises(FormatError):
        await aiotensor.load(io.BytesIO(with_index(small_file(), b"\x81\xa4tree" + value)))


async def test_an_absurd_index_size_is_refused_before_it_is_read(store):
    file = small_file()
    store.objects[URL] = file[:-56] + struct.pack("<Q", 2**50) + file[-48:]
    with pytest.raises(LimitError, match="index size"):
        await aiotensor.load(URL)


@given(st.lists(st.tuples(st.integers(0, 10_000), st.integers(0, 255)), min_size=1, max_size=3))
async def test_mutated_indexes_with_a_valid_hash(changes):
    file = (golden.FOLDER / "v1.aiot").read_bytes()
    packed = bytearray(msgspec.msgpack.encode(index_of(file)))
    for position, value in changes:
        packed[position % len(packed)] = value
    try:
        await aiotensor.load(io.BytesIO(with_index(file, bytes(packed))))
    except aiotensor.AiotensorError as error:
        assert str(error).isprintable()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n", "Git LFS pointer"),
        (b"\n<!DOCTYPE html><title>Sign in</title>", "HTML page"),
        (b"\x89HDF\r\n\x1a\n\0\0\0\0", "HDF5"),
        (b'{"error": "no such model"}', "not a shard index"),
        (b"", "empty"),
        (b"\x89AIOT\r\n\x1a\x02" + bytes(99), "version 2"),
    ],
)
async def test_the_error_says_what_a_non_checkpoint_file_is(content, cause):
    with pytest.raises(FormatError, match=cause):
        await aiotensor.load(io.BytesIO(content))
