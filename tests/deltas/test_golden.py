"""The golden files of the three features, also through a reader written from the specification."""

import math
import struct

import blake3
import msgspec
import pytest
import zstandard

from aiotensor import FormatError, sync
from aiotensor.format.native import reader
from tests import golden
from tests.deltas.states import KEY
from tests.golden.coded import ED25519, P256, version
from tests.support.compare import assert_same, raw
from tests.support.forge import index_of, saved

WIDTHS = {"int32": 4, "bfloat16": 2, "complex128": 8, "uint8": 1}


@pytest.mark.parametrize(
    ("name", "number", "options"),
    [
        ("v1_compressed.aiot", 0, {}),
        ("v1_deltas/1.aiot", 1, {}),
        ("v1_deltas/2.aiot", 2, {}),
        ("v1_deltas/encrypted-1.aiot", 1, {"key": KEY, "trust": P256.public_key()}),
    ],
)
def test_the_golden_files_load(name, number, options):
    assert_same(sync.load(golden.FOLDER / name, verify="required", **options), version(number))


def test_the_signed_golden_file():
    file = (golden.FOLDER / "v1_signed.aiot").read_bytes()
    assert saved(golden.weights(), sign=ED25519) == file
    loaded = sync.load(golden.FOLDER / "v1_signed.aiot", trust=ED25519.public_key())
    assert_same(loaded, golden.weights())
    wrapper = index_of(file)
    digest = blake3.blake3(wrapper["index"]).hexdigest()
    message = f"aiotensor checkpoint signature 1\0blake3:{digest}"
    ED25519.public_key().verify(wrapper["signature"], message.encode())
    assert wrapper["requires"] == ["signature"]
    assert msgspec.msgpack.decode(wrapper["index"])["checksum"] == "blake3"


@pytest.mark.parametrize(
    ("name", "feature"), [("v1_compressed.aiot", "compression"), ("v1_deltas/1.aiot", "delta")]
)
def test_a_reader_without_the_feature_names_it(name, feature, monkeypatch):
    monkeypatch.setattr(reader, "_KNOWN_FEATURES", reader._KNOWN_FEATURES - {feature})
    with pytest.raises(FormatError, match=feature):
        sync.load(golden.FOLDER / name)


def read_planes(data, count, width):
    numbers = [0] * count
    for byte in range(width):
        (nbytes,) = struct.unpack_from("<I", data)
        plane, data = data[4 : 4 + nbytes], data[4 + nbytes :]
        plane = zstandard.decompress(plane) if nbytes < count else plane
        numbers = [number | value << 8 * byte for number, value in zip(numbers, plane, strict=True)]
    return numbers, data


def read_records(path, encodings_seen):
    """Return the numbers of each record."""
    file = path.read_bytes()
    index, offset, records = index_of(file), 16, []
    base = "bases" in index and read_records(path.with_name(index["bases"][0][0]), encodings_seen)
    chunks = zip(index["encodings"], index["sizes"], strict=True)
    for record, (dtype, shape, _, _) in enumerate(index["tensors"]):
        width, numbers = WIDTHS[dtype], []
        total = math.prod(shape) * (2 if "complex" in dtype else 1)
        while count := min(index["chunk_nbytes"] // width, total - len(numbers)):
            encoding, size = next(chunks)
            data, offset = file[offset : offset + size], offset + size
            encodings_seen.add(encoding)
            if encoding == 0:
                chunk = [
                    int.from_bytes(data[n : n + width], "little") for n in range(0, size, width)
                ]
            elif encoding == 1:
                chunk, _ = read_planes(data, count, width)
            else:
                chunk = base[index["origins"][record]][len(numbers) :][:count]
            if encoding == 3:
                (changed,), position = struct.unpack_from("<I", data), -1
                gaps, data = read_planes(data[4:], changed, 4)
                for gap, code in zip(gaps, read_planes(data, changed, width)[0], strict=True):
                    position += gap + 1
                    difference = -(code + 1) // 2 if code % 2 else code // 2
                    chunk[position] = (chunk[position] + difference) % 256**width
            numbers += chunk
        records.append(numbers)
    return records


def test_a_reader_written_from_the_specification():
    records = read_records(golden.FOLDER / "v1_deltas/2.aiot", seen := set())
    for numbers, tensor in zip(records, list(version(2).values())[:-1], strict=True):
        width = tensor.nbytes // len(numbers)
        assert b"".join(number.to_bytes(width, "little") for number in numbers) == raw(tensor)
    assert seen == {0, 1, 2, 3}
