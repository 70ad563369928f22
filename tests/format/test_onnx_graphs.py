"""The tensors that an ONNX model has outside the initializers of its main graph."""

import io
from contextlib import suppress

import numpy
import onnx
import pytest
import torch
from onnx import helper, numpy_helper

import aiotensor
from aiotensor import AiotensorWarning
from aiotensor.format.onnx.wire import encode_field
from tests.support.compare import assert_same
from tests.support.samples import flipped

LARGE = torch.arange(128.0 * 128).reshape(128, 128)


def proto(values, name=""):
    return numpy_helper.from_array(numpy.asarray(torch.as_tensor(values)), name)


def constant(name, values):
    return helper.make_node("Constant", [], [name], value=proto(values, "not its name"))


def graph(nodes=(), initializers=(), **more):
    return helper.make_graph(nodes, "g", [], [], initializers, **more)


def file_of(model):
    model = helper.make_model(model) if isinstance(model, onnx.GraphProto) else model
    return io.BytesIO(model.SerializeToString())


def as_tensors(values):
    return {name: torch.as_tensor(value) for name, value in values.items()}


def model_with_every_holder():
    """Return a model without initializers, and its tensors in order."""
    inner = helper.make_node("Loop", [], ["loop"], body=graph([constant("deep", [4.0])]))
    nodes = [
        constant("c", [1.0, 2.0]),
        helper.make_node("Constant", [], ["f"], value_float=0.5),
        helper.make_node("Constant", [], ["i"], value_int=-3),
        helper.make_node("Constant", [], ["fs"], value_floats=[1.5, 2.5]),
        helper.make_node("Constant", [], ["is"], value_ints=[1, -1, 1 << 40]),
        helper.make_node("Conv", ["c"], ["conv"], strides=[2, 2], group=1, auto_pad="VALID"),
        helper.make_node("ConstantOfShape", ["is"], ["fill"], value=proto([7])),
        helper.make_node(
            "If",
            ["i"],
            ["if"],
            else_branch=graph([], [proto([1.0], "w")]),
            then_branch=graph([constant("w", [2.0]), inner], [proto([3.0], "only")]),
        ),
        helper.make_node("X", [], ["x"], domain="custom", many=[proto([5]), proto([6])]),
        helper.make_node("LinearRegressor", [], ["y"], domain="ai.onnx.ml", coefficients=[8.0]),
    ]
    default = helper.make_attribute("scale", proto([10.0]))
    function = helper.make_function(
        "custom", "fn", [], [], [constant("c", [9.0])], [], attribute_protos=[default]
    )
    model = helper.make_model(graph(nodes), functions=[function])
    model.training_info.add().algorithm.CopyFrom(graph([], [proto([11.0], "momentum")]))
    expected = {
        "c": [1.0, 2.0],
        "f": 0.5,
        "i": -3,
        "fs": [1.5, 2.5],
        "is": [1, -1, 1 << 40],
        "fill.value": [7],
        "if.else_branch.w": [1.0],
        "if.then_branch.w": [2.0],
        "deep": [4.0],
        "only": [3.0],
        "x.many.0": [5],
        "x.many.1": [6],
        "y.coefficients": [8.0],
        "momentum": [11.0],
        "fn.c": [9.0],
        "fn.scale": [10.0],
    }
    return model, as_tensors(expected)


async def test_a_model_without_initializers_loads_every_tensor(path):
    model, expected = model_with_every_holder()
    assert_same(await aiotensor.load(file_of(model)), expected)
    await aiotensor.convert(file_of(model), path)
    assert_same(await aiotensor.load(path), expected)


async def test_a_large_constant_stays_out_of_the_state_dict_but_stops_a_conversion(tmp_path):
    model = helper.make_model(graph([constant("w", LARGE), constant("b", [1.0])], [proto(2, "s")]))
    expected = as_tensors({"w": LARGE, "b": [1.0], "s": 2})
    with pytest.warns(AiotensorWarning, match="constants 'w', 'b'; root='onnx:all'"):
        assert list(await aiotensor.load(file_of(model))) == ["s"]
    with pytest.raises(TypeError, match="would lack the graph's constants 'w', 'b'"):
        await aiotensor.convert(file_of(model), tmp_path / "m.aiot")
    with pytest.warns(AiotensorWarning, match="constants 'w', 'b'"):
        await aiotensor.convert(file_of(model), tmp_path / "m.aiot", flat=True)
    await aiotensor.convert(file_of(model), tmp_path / "m.aiot", root="onnx:all")
    assert_same(await aiotensor.load(tmp_path / "m.aiot"), expected)
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, convert_attribute=True)
    assert (tmp_path / "m.onnx").stat().st_size < 1000
    assert_same(await aiotensor.load(tmp_path / "m.onnx", root="onnx:all"), expected)


async def test_the_operands_of_an_ordinary_export_are_named_but_not_returned():
    weights = {"weight": torch.ones(1, 2), "bias": torch.zeros(1)}
    model = graph([constant("shape", [1, -1])], [proto(t, name) for name, t in weights.items()])
    with pytest.warns(AiotensorWarning, match="constants 'shape'; root='onnx:all'"):
        assert_same(await aiotensor.load(file_of(model)), weights)
    everything = await aiotensor.load(file_of(model), root="onnx:all")
    assert_same(everything, as_tensors({"shape": [1, -1]}) | weights)
    with pytest.warns(AiotensorWarning, match="constants 'shape'"):
        await aiotensor.load_into(module := torch.nn.Linear(2, 1), file_of(model))
    assert_same(dict(module.state_dict()), weights)


async def test_an_initializer_keeps_its_name_whatever_collides():
    model = graph([constant("w", LARGE), constant("w", [2.0])], [proto([3.0], "w")])
    expected = as_tensors({"w#2": LARGE, "w#3": [2.0], "w": [3.0]})
    assert_same(await aiotensor.load(file_of(model), root="onnx:all"), expected)
    with pytest.raises(aiotensor.FormatError, match="two initializers"):
        await aiotensor.load(file_of(graph([], [proto(1, "w"), proto(2, "w")])))


async def test_packed_lists_and_zeros_beside_the_value():
    ints = encode_field(8, b"\x01\xac\x02") + encode_field(8, b"\x03") + encode_field(20, 7)
    floats = encode_field(7, numpy.array([1, 2], "<f4").tobytes()) + encode_field(20, 6)
    single = b"\x15" + numpy.float32(3).tobytes() + encode_field(3, 0) + encode_field(20, 1)
    nodes = b"".join(
        encode_field(1, encode_field(5, value) + encode_field(4, "Constant") + encode_field(2, key))
        for key, value in {"a": ints, "b": floats, "c": single}.items()
    )
    loaded = await aiotensor.load(io.BytesIO(encode_field(1, 8) + encode_field(7, nodes)))
    assert_same(loaded, as_tensors({"a": [1, 300, 3], "b": [1.0, 2.0], "c": 3.0}))


async def test_what_cannot_be_read_is_named(path):
    sparse = helper.make_sparse_tensor(proto([1.0], "thin"), proto([0]), [4])
    broken = constant("broken", [1.0])
    broken.attribute[0].t.dims[0] = 2
    nodes = [
        helper.make_node("Constant", [], ["words"], value_strings=["a"]),
        helper.make_node("Constant", [], ["few"], sparse_value=sparse),
        broken,
    ]
    with pytest.warns(AiotensorWarning, match="(?s)'words'.*'few'.*malformed constants 'broken'"):
        await aiotensor.convert(file_of(graph(nodes, [proto(1, "w")])), path)
    engine = helper.make_node("EPContext", [], ["out"], domain="com.microsoft", blob=b"x" * 20_000)
    model = graph([engine], [proto(1, "w")], sparse_initializer=[sparse])
    with pytest.warns(AiotensorWarning, match="'out.blob'.*'thin'"):
        assert list(await aiotensor.load(file_of(model))) == ["w"]
    with pytest.raises(TypeError, match=r"'out\.blob'.*'thin'"):
        await aiotensor.convert(file_of(model), path)


async def test_an_initializer_whose_tag_is_damaged_is_not_skipped_in_silence():
    lost = proto([1.0], "lost").SerializeToString()
    file = file_of(graph([], [proto([1.0], "lost"), proto([2.0], "kept")])).getvalue()
    damaged = file.replace(encode_field(5, lost), encode_field(4, lost))
    with pytest.warns(AiotensorWarning, match=f"{len(lost) + 2} bytes in fields"):
        assert list(await aiotensor.load(io.BytesIO(damaged))) == ["kept"]


async def test_subgraphs_may_not_be_nested_without_end():
    nested = b""
    for _ in range(500):
        nested = encode_field(1, encode_field(5, encode_field(6, nested)))
    with pytest.raises(aiotensor.LimitError, match="nesting"):
        await aiotensor.load(io.BytesIO(encode_field(1, 8) + encode_field(7, nested)))


@pytest.mark.filterwarnings("ignore::aiotensor.AiotensorWarning")
async def test_damage_at_any_byte_raises_only_format_errors():
    model, expected = model_with_every_holder()
    file = file_of(model).getvalue()
    async with aiotensor.Client() as client:
        for at in range(len(file)):
            with suppress(aiotensor.FormatError):
                await aiotensor.load(io.BytesIO(flipped(file, at, at % 8)), client=client)
            with suppress(aiotensor.FormatError):
                loaded = await aiotensor.load(io.BytesIO(file[:at]), client=client)
                assert_same(loaded, {name: expected[name] for name in loaded})


@pytest.mark.parametrize("shared", [(), ("m.onnx",), ("data",), ("m.onnx", "data")])
async def test_external_data_in_the_hubs_cache(tmp_path, shared):
    """A snapshot links to its repository's blobs, which may link to those of the whole cache."""
    (made := tmp_path / "made").mkdir()
    model = helper.make_model(graph([], [proto(LARGE, "w")]))
    onnx.save(model, made / "m.onnx", save_as_external_data=True, location="data")
    repository = tmp_path / "hub/models--org--name"
    (snapshot := repository / "snapshots" / ("c" * 40) / "onnx").mkdir(parents=True)
    (repository / "blobs").mkdir()
    for digit, name in [("a", "m.onnx"), ("b", "data")]:
        blob = (made / name).rename(repository / "blobs" / (digit * 64))
        if name in shared:
            (folder := tmp_path / "hub/blobs" / (digit * 2)).mkdir(parents=True)
            blob.symlink_to(blob.rename(folder / blob.name))
        (snapshot / name).symlink_to(blob)
    assert_same(await aiotensor.load(snapshot / "m.onnx"), {"w": LARGE})
    (snapshot / "data").resolve().rename(outside := tmp_path / "hub/token")
    (snapshot / "data").unlink()
    (snapshot / "data").symlink_to(outside)
    with pytest.raises(aiotensor.FormatError, match="out of the folder"):
        await aiotensor.load(snapshot / "m.onnx")
