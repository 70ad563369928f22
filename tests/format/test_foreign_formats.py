"""tensorizer, ONNX, TVM and Burnpack files against reference libraries, and damaged files."""

import io
import subprocess
import sys
from contextlib import suppress

import cbor2
import numpy
import onnx
import onnx_ir
import pytest
import tensorizer
import torch
from onnx import numpy_helper

import aiotensor
from tests.support.compare import assert_same, raw
from tests.support.forge import saved
from tests.support.samples import MIB, NOT_IN_THIS_TORCH, flipped, model, noise

KEY = bytes(range(32))
COMMON_DTYPES = (
    "float64 float32 float16 bfloat16 int64 int32 int16 int8 uint64 uint32 uint16 uint8 bool"
)


def every_dtype(more=""):
    """Return tensors of the common dtypes and those in `more`, plus some edge cases."""
    names = [name for name in f"{COMMON_DTYPES} {more}".split() if name not in NOT_IN_THIS_TORCH]
    state = {name: noise((3, 5), getattr(torch, name)) for name in names}
    return state | {
        "scalar": torch.tensor(2.5),
        "none": torch.empty(0, 4),
        "é/权重": noise(300_001),
    }


def write_with_tensorizer(path, state, **options):
    serializer = tensorizer.TensorSerializer(path, **options)
    if isinstance(state, torch.nn.Module):
        serializer.write_module(state)
    else:
        serializer.write_state_dict(state)
    serializer.close()
    return path


async def test_tensorizer_nested_meta_and_module(path):
    state = {"layers": [every_dtype("float8_e4m3fn complex64"), {"w": torch.ones(1)}]}
    write_with_tensorizer(path, state | {"meta": torch.empty(2, device="meta")})
    assert_same(await aiotensor.load(path, verify="required"), state | {"meta": torch.zeros(2)})
    source, module = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)
    await aiotensor.load_into(module, write_with_tensorizer(path, source))
    assert_same(module.state_dict(), source.state_dict())


@pytest.mark.skipif(not tensorizer._crypt.available, reason="tensorizer needs libsodium")
async def test_tensorizer_encrypted(path):
    cheap = tensorizer.EncryptionParams.from_string("é", opslimit=1, memlimit=8192)
    for params, key in [
        (tensorizer.EncryptionParams(KEY), KEY),
        (cheap, aiotensor.Passphrase("é")),
    ]:
        write_with_tensorizer(path, model(), encryption=params)
        assert_same(await aiotensor.load(path, key=key), model())
        part = await aiotensor.load(
            path, key=params.key, slices={"embed": slice(MIB, MIB + 9)}, verify=False
        )
        assert_same(part["embed"], model()["embed"][MIB : MIB + 9])
        for wrong in (None, bytes(32)):
            with pytest.raises(aiotensor.WrongKeyError):
                await aiotensor.load(path, key=wrong)
    with pytest.raises(aiotensor.IntegrityError, match="not authentic"):
        await aiotensor.load(io.BytesIO(flipped(path.read_bytes(), 5 * MIB)), key=key, verify=False)


async def test_tensorizer_in_redis(path, redis_server, name):
    state = {"a:7": torch.ones(3), "none": torch.empty(0)} | model()
    for prefix, stored in [(f"{name}[1]", state), (f"{name}[1]:v2", model(1))]:
        with tensorizer.TensorDeserializer(
            write_with_tensorizer(path, stored), lazy_load=True, device="cpu"
        ) as source:
            source.to_redis(redis_server.client, prefix)
    assert_same(await aiotensor.load(url := f"{redis_server.url}/{name}[1]"), state)
    redis_server.client.delete(max(redis_server.client.keys(f"{name}?1?:norm:*")))
    with pytest.raises(aiotensor.IntegrityError, match="evicted"):
        await aiotensor.load(url, verify=False)


def onnx_model(initializers, **graph):
    return onnx.helper.make_model(onnx.helper.make_graph([], "g", [], [], initializers, **graph))


@pytest.mark.parametrize("how", ["raw", "typed", "external"])
async def test_onnx_that_onnx_wrote(tmp_path, how):
    state = every_dtype("complex64") | {"é/权重": noise(100_001, torch.int32)}
    state = {
        name: t.nan_to_num() if t.is_floating_point() or t.is_complex() else t
        for name, t in state.items()
    }
    arrays = await aiotensor.load(io.BytesIO(saved(state)), framework="numpy")
    protos = [numpy_helper.from_array(array, name) for name, array in arrays.items()]
    if how == "typed":
        protos = [
            onnx.helper.make_tensor(p.name, p.data_type, p.dims, arrays[p.name]) for p in protos
        ]
    options = {"save_as_external_data": how == "external", "location": "w.bin", "size_threshold": 0}
    onnx.save(onnx_model(protos), tmp_path / "m.onnx", **options)
    assert_same(await aiotensor.load(tmp_path), state)


async def test_onnx_loads_what_is_written(tmp_path):
    state = every_dtype("complex128 float8_e5m2 float8_e8m0fnu")
    state["tied"] = state["float32"]
    for _ in range(2):
        await aiotensor.save(state, path := tmp_path / "m.onnx", metadata={"a": "b"}, prune=True)
    assert len(list(tmp_path.iterdir())) == 2
    onnx.checker.check_model(path)
    loaded = onnx.load(path)
    assert {p.key: p.value for p in loaded.metadata_props} == {"a": "b"}
    found = {
        p.name: (tuple(p.dims), numpy_helper.to_array(p).tobytes())
        for p in loaded.graph.initializer
    }
    assert found == {name: (tensor.shape, raw(tensor)) for name, tensor in state.items()}
    assert onnx_ir.load(path).graph.initializers["é/权重"].const_value.tobytes() == raw(
        state["é/权重"]
    )
    assert_same(await aiotensor.load(path), state)


async def test_convert_does_not_destroy_an_onnx_model_from_another_tool(tmp_path):
    proto = onnx_model([numpy_helper.from_array(numpy.ones(1000, "f4"), "w")])
    onnx.save(proto, source := tmp_path / "a.onnx", save_as_external_data=True, location="w.data")
    (copy := tmp_path / "b.onnx").write_bytes(source.read_bytes())
    with pytest.raises(ValueError, match="bare weights"):
        await aiotensor.convert(source, source, dtype="float16")
    await aiotensor.convert(source, copy, dtype="float16", prune=True)
    assert_same(await aiotensor.load(source), {"w": torch.ones(1000)})


async def test_onnx_types_that_torch_lacks(tmp_path, path):
    packed = onnx.helper.make_tensor("q", onnx.TensorProto.INT4, [3], [1, -2, 3])
    strings = onnx.helper.make_tensor("s", onnx.TensorProto.STRING, [1], [b"x"])
    onnx.save(onnx_model([packed, strings]), source := tmp_path / "m.onnx")
    with pytest.raises(TypeError, match="strings 's'"):
        await aiotensor.convert(source, path)
    with pytest.warns(aiotensor.AiotensorWarning, match="strings 's'"):
        await aiotensor.convert(source, path, flat=True)
    async with aiotensor.open(path) as checkpoint:
        assert checkpoint.tensors["q"] == aiotensor.TensorInfo("uint8", (2,), 2, "INT4", (3,))
    with pytest.raises(ValueError, match="'q' has dtype INT4"):
        await aiotensor.convert(path, tmp_path / "m.params")
    await aiotensor.convert(path, source)
    assert numpy_helper.to_array(onnx.load(source).graph.initializer[0]).tolist() == [1, -2, 3]


@pytest.mark.parametrize("location", ["../secret", "{root}/secret", "link", "file://{root}/secret"])
async def test_onnx_data_stays_in_its_folder(tmp_path, location):
    (tmp_path / "secret").write_bytes(b"four")
    (folder := tmp_path / "model").mkdir()
    (folder / "link").symlink_to(tmp_path / "secret")
    tensor = onnx.TensorProto(name="w", data_type=2, dims=[4], data_location=1)
    tensor.external_data.add(key="location", value=location.format(root=tmp_path))
    (folder / "m.onnx").write_bytes(onnx_model([tensor]).SerializeToString())
    with pytest.raises(aiotensor.FormatError, match="folder"):
        await aiotensor.load(folder / "m.onnx")


def test_tvm_and_aiotensor_load_each_others_files(tmp_path):
    """TVM runs in a subprocess, because its native libraries conflict with the other formats'."""
    state = every_dtype("float8_e4m3fn float8_e5m2")
    aiotensor.sync.save(state, ours := tmp_path / "ours.params")
    script = (
        "import sys; from tvm import runtime as r; "
        "r.save_param_dict_to_file(dict(r.load_param_dict_from_file(sys.argv[1])), sys.argv[2])"
    )
    subprocess.run([sys.executable, "-c", script, ours, tmp_path / "theirs"], check=True)
    loaded = aiotensor.sync.load(tmp_path / "theirs")
    assert_same({name: loaded[name] for name in state}, state)
    with pytest.raises(ValueError, match="cannot hold the metadata"):
        aiotensor.sync.save(state, ours, metadata={"a": "b"})


async def test_burnpack_as_it_is_specified(tmp_path):
    state = every_dtype() | {"lr": 0.5, "on": True, "step": 7}
    await aiotensor.save(state, path := tmp_path / "m.bpk", metadata={"a": "b"})
    assert_same(dict(sorted((await aiotensor.load(path)).items())), dict(sorted(state.items())))
    file = path.read_bytes()
    end = 10 + int.from_bytes(file[6:10], "little")
    index, data = cbor2.loads(file[10:end]), file[end + -end % 256 :]
    assert index["scalars"] == {"lr": {"Float": 0.5}, "on": {"Bool": True}, "step": {"UInt": 7}}
    for name, record in index["tensors"].items():
        assert record["data_offsets"][0] % 256 == 0 and data[slice(*record["data_offsets"])] == raw(
            state[name]
        )
    for value in (torch.ones(1, dtype=torch.complex64), "text"):
        with pytest.raises((TypeError, ValueError), match="'x'"):
            await aiotensor.save({"x": value}, path)
    with pytest.raises(aiotensor.FormatError, match="tag"):
        await aiotensor.load(io.BytesIO(b"NRUB\x01\x00\x04\x00\x00\x00\xd8\x23\x61a"))


def sample(format, path):
    """Write a small file in `format`, and return its tensors and its bytes."""
    state = {"a": noise((2, 3), torch.int16), "b": noise(5)}
    if format in ("zip", "legacy"):
        torch.save(state, path, _use_new_zipfile_serialization=format == "zip")
    elif format == "tensorizer":
        write_with_tensorizer(path, state)
    elif format == "onnx":
        protos = [onnx.helper.make_tensor("a", 5, [2, 3], state["a"].numpy())]
        onnx.save(
            onnx_model([*protos, numpy_helper.from_array(numpy.asarray(state["b"]), "b")]), path
        )
    else:
        aiotensor.sync.save(state, path, format=format)
    return state, path.read_bytes()


@pytest.mark.parametrize("format", ["zip", "legacy", "tensorizer", "onnx", "tvm", "burnpack"])
async def test_damage_raises_only_aiotensor_errors_and_never_passes_a_checksum(path, format):
    state, file = sample(format, path)
    # Skip most of the space that tensorizer reserves for its index.
    positions = [at for at in range(len(file)) if not 300 < at < 262_200 or format != "tensorizer"]
    async with aiotensor.Client() as client:
        for at in positions:
            for damaged, is_checked in [
                (file[:at], True),
                (flipped(file, at, at % 8), format in ("zip", "tensorizer")),
            ]:
                # The tests run with warnings as errors, and a warning tells of the damage too.
                with suppress(
                    aiotensor.FormatError,
                    aiotensor.IntegrityError,
                    aiotensor.WrongKeyError,
                    aiotensor.AiotensorWarning,
                ):
                    loaded = await aiotensor.load(io.BytesIO(damaged), client=client)
                    if is_checked:
                        assert_same(loaded, state, f"byte {at}")
