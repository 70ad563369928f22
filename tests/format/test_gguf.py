"""Reading GGUF files, compared with the `gguf` package, which also writes them."""

import io
import json
import struct

import gguf
import numpy
import pytest
import torch
from gguf import GGMLQuantizationType, GGUFEndian, GGUFValueType

import aiotensor
from aiotensor import AiotensorWarning, FormatError, IntegrityError, LimitError, NotFoundError
from tests.support.compare import assert_same, raw

PLAIN = ["float32", "float16", "float64", "int8", "int16", "int32", "int64"]
# The package's size for Q8_1 differs from ggml's, and no model is stored in that type.
QUANTIZED = [
    kind for kind, (n, _) in gguf.GGML_QUANT_SIZES.items() if n > 1 and kind.name != "Q8_1"
]
both_orders = pytest.mark.parametrize("order", GGUFEndian, ids=lambda order: order.name)


def plain_tensors():
    tensors = {name: numpy.arange(24).reshape(2, 3, 4).astype(name) for name in PLAIN}
    return tensors | {"empty": numpy.ones((0, 2), "float32"), "poids.é": numpy.ones(3, "int8")}


def as_torch(arrays):
    return {name: torch.from_numpy(array) for name, array in arrays.items()}


def write(path, tensors, prepare=lambda writer: None, **options):
    writer = gguf.GGUFWriter(path, "llama", **options)
    prepare(writer)
    for name, array in tensors.items():
        writer.add_tensor(name, array)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def text(value):
    return struct.pack("<Q", len(value)) + value


def forged(keys=(), tensors=(), data=b"", version=3):
    """Return a file. A key is (name, type, bytes), and a tensor is (name, dims, type, offset)."""
    header = b"GGUF" + struct.pack("<IQQ", version, len(tensors), len(keys))
    for name, kind, value in keys:
        header += text(name) + struct.pack("<I", kind) + value
    for name, dims, kind, offset in tensors:
        header += text(name) + struct.pack(f"<I{len(dims)}QIQ", len(dims), *dims, kind, offset)
    return io.BytesIO(header + bytes(-len(header) % 32) + data)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.gguf"


@both_orders
@pytest.mark.parametrize("alignment", [8, 32, 4096])
async def test_plain_tensors(path, order, alignment):
    write(path, plain_tensors(), lambda w: w.add_custom_alignment(alignment), endianess=order)
    expected = as_torch(plain_tensors())
    assert_same(await aiotensor.load(path), expected)
    assert_same(await aiotensor.load(path.parent, mmap=True, format="gguf"), expected)
    index = (slice(1, 2), ..., slice(1, None, 2))
    found = await aiotensor.load(path, select="float16", slices={"float16": index}, dtype="float32")
    assert_same(found, {"float16": expected["float16"][index].float()})
    with pytest.raises(IntegrityError, match="no checksums"):
        await aiotensor.load(path, verify="required")


@both_orders
async def test_bfloat16_and_a_scalar(path, order):
    values = torch.tensor([[1.5, -2.25]], dtype=torch.bfloat16)
    bits = values.view(torch.int16).numpy()

    def add(writer):
        writer.add_tensor("b", bits, raw_dtype=GGMLQuantizationType.BF16)

    write(path, {"s": numpy.array(7, "int32")}, add, endianess=order)
    assert_same(await aiotensor.load(path), {"b": values, "s": torch.tensor(7, dtype=torch.int32)})


@both_orders
async def test_every_quantized_type_comes_as_its_blocks(path, order):
    generator = numpy.random.default_rng(0)

    def add(writer):
        for kind in QUANTIZED:
            blocks = generator.integers(256, size=(3, 2 * gguf.GGML_QUANT_SIZES[kind][1]))
            writer.add_tensor(kind.name, blocks.astype("uint8"), raw_dtype=kind)

    write(path, {}, add, endianess=order)
    await aiotensor.convert(path, path.with_suffix(".aiot"))
    for source in (path, path.with_suffix(".aiot")):
        found = await aiotensor.load(source, dtype="float32")
        async with aiotensor.open(source) as checkpoint:
            assert list(checkpoint.tensors) == [kind.name for kind in QUANTIZED]
            for tensor in gguf.GGUFReader(path).tensors:
                assert_same(found[tensor.name], torch.from_numpy(numpy.array(tensor.data)))
                info = checkpoint.tensors[tensor.name]
                assert info.raw_shape == tuple(reversed(tensor.shape))
                assert info.raw_dtype == tensor.name + " big-endian" * (order is GGUFEndian.BIG)


@pytest.mark.parametrize("width", [32, 34, None], ids=["elements", "bytes", "lazy"])
async def test_blocks_are_not_cast_into_a_module(path, width):
    kind = GGMLQuantizationType.Q8_0
    blocks = gguf.quantize(numpy.full((4, 32), 127, "float32"), kind)
    write(path, {}, lambda writer: writer.add_tensor("weight", blocks, raw_dtype=kind))
    layer = torch.nn.Linear(width, 4, bias=False) if width else torch.nn.LazyLinear(4, bias=False)
    with pytest.raises(aiotensor.MismatchError, match=r"raw bytes.*Q8_0"):
        await aiotensor.load_into(layer, path)
    if width != 34:
        await aiotensor.load_into(
            layer, path, transform=lambda _, t: torch.from_numpy(gguf.dequantize(t.numpy(), kind))
        )
        assert torch.equal(layer.weight, torch.full((4, 32), 127.0))


async def test_a_type_from_the_future_does_not_block_the_others():
    file = forged(tensors=[(b"new", [5, 2], 999, 0), (b"old", [1], 24, 32)], data=bytes(range(33)))
    async with aiotensor.open(file) as checkpoint:
        info = checkpoint.tensors["new"]
        assert (info.raw_dtype, info.raw_shape) == ("type 999", (2, 5))
        assert raw(await checkpoint.get("new")) == bytes(range(32))
        assert (await checkpoint.get("old")).item() == 32


@both_orders
async def test_typed_metadata(path, order):
    numbers = {kind: 3 for kind in GGUFValueType if "INT" in kind.name}
    values = numbers | {GGUFValueType.FLOAT32: 0.1, GGUFValueType.FLOAT64: 0.1}
    values[GGUFValueType.BOOL] = True

    def add(writer):
        for kind, value in values.items():
            writer.add_key_value(kind.name, value, kind)
        writer.add_array("tokens", [f"é{number}" * (number % 5) for number in range(20_000)])
        writer.add_array("scores", [0.5, -1.0])
        writer.add_string("digits", "3")

    write(path, {}, add, endianess=order)
    async with aiotensor.open(path) as checkpoint:
        metadata, types = checkpoint.metadata, checkpoint.metadata_types
    arrays = {"tokens": "array[string]", "scores": "array[float32]"}
    assert types == {kind.name: kind.name.lower() for kind in values} | arrays
    found = {key: json.loads(value) if key in types else value for key, value in metadata.items()}
    fields = gguf.GGUFReader(path).fields
    assert found == {key: fields[key].contents() for key in fields if not key.startswith("GGUF.")}


async def test_nested_arrays_and_text_that_is_not_utf8():
    nested = struct.pack("<IQ", 9, 2) + struct.pack("<IQBB", 0, 2, 1, 2) + struct.pack("<IQ", 0, 0)
    file = forged([(b"nested", 9, nested), (b"odd", 8, text(b"a\xff"))], version=2)
    async with aiotensor.open(file) as checkpoint:
        assert checkpoint.metadata == {"nested": "[[1, 2], []]", "odd": r"a\xff"}
        assert checkpoint.metadata_types == {"nested": "array[array[uint8]]"}


@pytest.fixture
def parts(tmp_path):
    write(tmp_path / "my model.gguf", plain_tensors(), split_max_tensors=3)
    return sorted(tmp_path.iterdir())


async def test_a_split_model_loads_from_its_first_part(parts, web):
    web.files = {f"/{part.name}": part.read_bytes() for part in parts}
    for url in (parts[0], parts[0].parent, f"{web.url}/my%20model-00001-of-00003.gguf"):
        assert_same(await aiotensor.load(url), as_torch(plain_tensors()))


async def test_a_later_part_alone_warns(parts):
    with pytest.warns(AiotensorWarning, match="part 2 of 3"):
        assert list(await aiotensor.load(parts[1])) == PLAIN[3:6]


async def test_parts_that_do_not_belong_together(parts):
    with pytest.raises(FormatError, match="-00001-of-00003"):
        await aiotensor.load(io.BytesIO(parts[0].read_bytes()))
    last = parts[2].read_bytes()
    parts[2].write_bytes(last.replace(b"int64", b"int32"))
    with pytest.raises(FormatError, match="'int32' is in two parts"):
        await aiotensor.load(parts[0])
    parts[2].write_bytes(parts[1].read_bytes())
    with pytest.raises(FormatError, match="is not part 3 of 3"):
        await aiotensor.load(parts[0])
    parts[2].unlink()
    with pytest.raises(NotFoundError, match="00003-of-00003"):
        await aiotensor.load(parts[0])


@both_orders
async def test_truncation_at_every_byte(path, order):
    tensors = {"a": numpy.ones(3, "float16"), "b": numpy.ones((2, 4), "float32")}
    data = write(
        path, tensors, lambda w: w.add_array("t", ["x", "yz"]), endianess=order
    ).read_bytes()
    async with aiotensor.Client() as client:
        for size in range(len(data)):
            with pytest.raises(FormatError):
                await aiotensor.load(io.BytesIO(data[:size]), client=client)


@pytest.mark.parametrize(
    ("file", "error", "cause"),
    [
        (forged(version=1), FormatError, "version 1"),
        (forged([(b"k", 13, b"")]), FormatError, "unknown type"),
        (forged([(b"k", 0, b"1")] * 2), FormatError, "twice"),
        (forged([(b"general.alignment", 4, bytes(4))]), FormatError, "power of two"),
        (forged([(b"general.alignment", 8, text(b"32"))]), FormatError, "not a count"),
        (forged([(b"k", 9, struct.pack("<IQ", 8, 1 << 60))]), LimitError, "metadata values"),
        (forged([(b"k", 9, struct.pack("<IQ", 9, 1) * 200)]), LimitError, "nesting"),
        (io.BytesIO(b"GGUF" + struct.pack("<IQQ", 3, 1 << 40, 0)), LimitError, "tensor count"),
        (io.BytesIO(b"GGUF" + struct.pack("<IQQ", 3, 0, 1 << 40)), LimitError, "keys"),
        (forged(tensors=[(b"t", [1] * 65, 0, 0)]), LimitError, "rank"),
        (forged(tensors=[(b"t", [1 << 40] * 2, 0, 0)]), LimitError, "size"),
        (forged(tensors=[(b"t", [0], 0, 0)] * 2), FormatError, "two tensors"),
        (forged(tensors=[(b"t", [33], 8, 0)], data=bytes(64)), FormatError, "whole Q8_0 blocks"),
        (forged(tensors=[(b"t", [1], 0, 32)], data=bytes(64)), FormatError, "gap"),
        (forged([], [(b"t", [1], 0, 0), (b"u", [1], 0, 0)], bytes(32)), FormatError, "overlaps"),
        (
            forged(tensors=[(b"t", [1], 0, 0)], data=bytes(33)),
            FormatError,
            "truncate the file to 96",
        ),
    ],
)
async def test_a_malformed_file_is_refused(file, error, cause):
    with pytest.raises(error, match=cause):
        await aiotensor.load(file)
