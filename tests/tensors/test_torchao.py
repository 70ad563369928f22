"""torchao's quantized weights, checked against torchao's own reader and writer."""

import json
import sys
from pathlib import Path

import pytest
import safetensors
import safetensors.torch
import torch
from torch import nn

import aiotensor
from aiotensor.format.native import reader

ao = pytest.importorskip("torchao.quantization")
support = pytest.importorskip("torchao.prototype.safetensors.safetensors_support")
mx_tensor = pytest.importorskip("torchao.prototype.mx_formats.mx_tensor")
nvfp4_tensor = pytest.importorskip("torchao.prototype.mx_formats.nvfp4_tensor")

CONFIGS = {
    "int8": ao.Int8WeightOnlyConfig,
    "int8-activations": ao.Int8DynamicActivationInt8WeightConfig,
    "intx": ao.IntxWeightOnlyConfig,
    "float8": ao.Float8WeightOnlyConfig,
}
INPUT = torch.linspace(-1, 1, 3 * 64).reshape(3, 64).bfloat16()
PARTS = ["0._weight_qdata", "0._weight_scale", "0._weight_zero_point"]
GOLDEN = Path(__file__).parent.parent / "golden" / "torchao.aiot"


def plain_model(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(64, 32), nn.LayerNorm(32), nn.Linear(32, 8)).bfloat16()


def model(config="int8", seed=0):
    quantized = plain_model(seed)
    ao.quantize_(quantized, CONFIGS[config]())
    return quantized


def assert_same_weight(found, expected):
    assert (type(found), found.shape, found.dtype) == (
        type(expected),
        expected.shape,
        expected.dtype,
    )
    assert found.__tensor_flatten__() == expected.__tensor_flatten__()
    for part in expected.__tensor_flatten__()[0]:
        ours, theirs = getattr(found, part), getattr(expected, part)
        assert ours.dtype == theirs.dtype
        assert torch.equal(ours.view(torch.uint8), theirs.view(torch.uint8))


def write_with_torchao(path, module, change=lambda metadata: None):
    tensors, metadata = support.flatten_tensor_state_dict(module.state_dict())
    change(metadata)
    safetensors.torch.save_file(tensors, path, metadata)
    return path


def read_with_torchao(*paths):
    tensors, metadata = {}, {}
    for path in paths:
        tensors |= safetensors.torch.load_file(path)
        with safetensors.safe_open(path, "pt") as file:
            metadata |= file.metadata()
    state, leftovers = support.unflatten_tensor_state_dict(tensors, metadata)
    assert not leftovers
    return state


@pytest.mark.parametrize("shard_bytes", [None, 100])
@pytest.mark.parametrize("name", ["m.aiot", "m.safetensors"])
@pytest.mark.parametrize("config", CONFIGS)
async def test_weights_come_back(tmp_path, config, name, shard_bytes):
    saved = model(config)
    url = (await aiotensor.save(saved, tmp_path / name, max_shard_bytes=shard_bytes)).url
    state = await aiotensor.load(url, verify="required")
    assert list(state) == list(saved.state_dict())
    assert_same_weight(state["0.weight"], saved[0].weight)
    by_torch = model(config, seed=1)
    by_torch.load_state_dict(state)
    assert torch.equal(by_torch(INPUT), saved(INPUT))

    live = model(config, seed=1)
    weight = live[0].weight
    with pytest.raises(aiotensor.MismatchError, match=r"'0\.weight' has other values"):
        await aiotensor.verify(url, module=live)
    report = await aiotensor.load_into(live, url, atomic=bool(shard_bytes))
    assert sorted(report.loaded) == sorted(state)
    assert live[0].weight is weight
    assert torch.equal(live(INPUT), saved(INPUT))
    await aiotensor.verify(url, module=live)


@pytest.mark.parametrize("name", ["m.aiot", "m.safetensors"])
async def test_block_scaled_weights_come_back(tmp_path, name):
    weight = plain_model()[0].weight.detach()
    state = {
        "mx": mx_tensor.MXTensor.to_mx(weight, torch.float8_e4m3fn),
        "nv": nvfp4_tensor.NVFP4Tensor.to_nvfp4(weight),
    }
    await aiotensor.save(state, tmp_path / name)
    loaded = await aiotensor.load(tmp_path / name)
    for key, saved in state.items():
        assert_same_weight(loaded[key], saved)


@pytest.mark.parametrize("config", CONFIGS)
async def test_torchao_reads_our_files_and_we_read_its(tmp_path, config):
    saved = model(config)
    await aiotensor.save(saved, tmp_path / "m.safetensors", max_shard_bytes=100)
    by_torchao = plain_model(seed=1)
    by_torchao.load_state_dict(read_with_torchao(*tmp_path.glob("*.safetensors")), assign=True)
    assert torch.equal(by_torchao(INPUT), saved(INPUT))

    theirs = write_with_torchao(tmp_path / "theirs.safetensors", saved)
    live = model(config, seed=1)
    await aiotensor.load_into(live, theirs)
    assert torch.equal(live(INPUT), saved(INPUT))
    await aiotensor.verify(theirs, module=model(config))


async def test_an_empty_module_adopts_the_weights(tmp_path):
    await aiotensor.save(model(), tmp_path / "m.aiot")
    with aiotensor.empty_weights():
        empty = plain_model()
    await aiotensor.load_into(empty, tmp_path / "m.aiot")
    assert_same_weight(empty[0].weight, model()[0].weight)
    assert torch.equal(empty(INPUT), model()(INPUT))


@pytest.mark.parametrize(
    ("stored", "live"),
    [(model, plain_model), (plain_model, model), (model, lambda seed: model("float8", seed))],
)
async def test_another_quantization_is_a_mismatch(tmp_path, stored, live):
    await aiotensor.save(stored(seed=0), tmp_path / "m.aiot")
    module = live(seed=1)
    with pytest.raises(aiotensor.MismatchError, match=r"0\.weight.*quantiz") as raised:
        await aiotensor.load_into(module, tmp_path / "m.aiot")
    assert len(str(raised.value)) < 1000
    assert torch.equal(module(INPUT), live(seed=1)(INPUT))


@pytest.mark.parametrize("name", ["m.aiot", "m.safetensors"])
async def test_options_see_one_weight_unless_they_ask_for_parts(tmp_path, name):
    saved = model()
    url = (await aiotensor.save(saved, tmp_path / name, max_shard_bytes=100)).url
    weights = await aiotensor.load(
        url, select="*.weight", rename={"0.weight": "w"}, dtype="float16"
    )
    assert list(weights) == ["w", "1.weight", "2.weight"]
    assert_same_weight(weights["w"], saved[0].weight)
    assert weights["1.weight"].dtype == torch.float16
    assert_same_weight((await aiotensor.load(url, root="0"))["weight"], saved[0].weight)
    assert_same_weight((await aiotensor.load(url, mmap=True))["0.weight"], saved[0].weight)
    assert (await aiotensor.load(url, device="meta"))["0.weight"].qdata.is_meta

    assert list(await aiotensor.load(url, select="0.*qdata")) == ["0._weight_qdata"]
    for options in ({"flat": True}, {"transform": lambda _, tensor: tensor}, {"slices": {}}):
        parts = await aiotensor.load(url, **options)
        assert list(parts)[:3] == PARTS
        assert torch.equal(parts["0._weight_qdata"], saved[0].weight.qdata)
    with pytest.raises(ValueError, match=r"'0\.weight' is a quantized weight"):
        await aiotensor.load_into(model(), url, transform=lambda _, tensor: tensor)


async def test_a_training_state_keeps_nesting_and_ties(tmp_path):
    weight = model()[0].weight
    state = {"models": [{"embed.weight": weight, "head.weight": weight.detach()}], "step": 3}
    pending = await aiotensor.start_save(state, tmp_path / "m.aiot", key=bytes(32))
    weight.qdata.zero_()
    await pending.wait()
    loaded = await aiotensor.load(tmp_path / "m.aiot", key=bytes(32))
    [weights] = loaded["models"]
    assert weights["embed.weight"] is weights["head.weight"]
    assert_same_weight(weights["head.weight"], model()[0].weight)
    assert loaded["step"] == 3


async def test_conversions_keep_the_weights(tmp_path):
    saved = model()
    theirs = write_with_torchao(tmp_path / "theirs.safetensors", saved)
    await aiotensor.convert(theirs, tmp_path / "m.aiot", dtype="bfloat16", rename="new.{}".format)
    await aiotensor.convert(tmp_path / "m.aiot", tmp_path / "m.safetensors")
    await aiotensor.convert(tmp_path / "m.aiot", tmp_path / "bare.aiot", metadata={})
    for state in (
        read_with_torchao(tmp_path / "m.safetensors"),
        await aiotensor.load(tmp_path / "bare.aiot"),
    ):
        assert state.keys() == {f"new.{name}" for name in saved.state_dict()}
        assert_same_weight(state["new.0.weight"], saved[0].weight)
    with pytest.warns(aiotensor.AiotensorWarning, match=r"only the parts .*'new\.0\.weight'"):
        await aiotensor.convert(tmp_path / "m.aiot", tmp_path / "m.onnx")


async def test_a_weight_that_lacks_a_part_loads_as_its_other_parts(tmp_path):
    await aiotensor.save(model(), tmp_path / "m.aiot")
    with pytest.warns(aiotensor.AiotensorWarning, match="_scale' will load as plain tensors"):
        await aiotensor.convert(tmp_path / "m.aiot", tmp_path / "cut.aiot", select=PARTS[:2])
    assert list(await aiotensor.load(tmp_path / "cut.aiot")) == PARTS[:2]
    with pytest.warns(aiotensor.AiotensorWarning, match="'0._WEIGHT_QDATA'.* as plain tensors"):
        await aiotensor.convert(tmp_path / "m.aiot", tmp_path / "cut.aiot", rename=str.upper)


@pytest.mark.parametrize("name", ["m.aiot", "m.safetensors"])
async def test_a_call_that_sees_parts_names_the_weights_that_select_misses(tmp_path, name):
    url = (await aiotensor.save(model(), tmp_path / name, max_shard_bytes=100)).url
    missed = r"left out the quantized weights '0\.weight', '2\.weight'"
    with pytest.warns(aiotensor.AiotensorWarning, match=missed):
        await aiotensor.convert(url, tmp_path / "copy.aiot", select="*.weight")
    with pytest.warns(aiotensor.AiotensorWarning, match=missed):
        assert list(await aiotensor.load(url, select="*.weight", flat=True)) == ["1.weight"]
    await aiotensor.convert(url, tmp_path / "copy.aiot", select=["*.weight", "*_weight_*"])
    assert list(await aiotensor.load(tmp_path / "copy.aiot")) == [f"{n}.weight" for n in range(3)]
    await aiotensor.convert(url, tmp_path / "copy.aiot", select="*.bias")


@pytest.mark.parametrize("name", ["m.aiot", "m.safetensors"])
async def test_parts_that_the_caller_flattened_stay_parts(tmp_path, name):
    tensors, metadata = support.flatten_tensor_state_dict(model().state_dict())
    await aiotensor.save(tensors, tmp_path / name, metadata=metadata)
    assert list(await aiotensor.load(tmp_path / name)) == list(tensors)


async def test_without_torchao_the_parts_load_with_a_warning(tmp_path, monkeypatch):
    await aiotensor.save(model(), tmp_path / "m.aiot")
    monkeypatch.setitem(sys.modules, "torchao.prototype.safetensors.safetensors_utils", None)
    with pytest.warns(aiotensor.AiotensorWarning, match="install a release of torchao"):
        assert list(await aiotensor.load(tmp_path / "m.aiot"))[:3] == PARTS


@pytest.mark.parametrize(
    "members",
    [
        {"_type": "PerRow"},
        {"_type": "os.system"},
        {"_data": {"block_size": [1, 64], "dtype": {"_type": "torch.dtype", "_data": "load"}}},
        {"_data": {"block_size": {"_type": "Popen", "_data": "true"}}},
        {"_data": 7},
        {"_tuples": 7},
    ],
)
async def test_a_description_can_name_only_listed_classes(tmp_path, members):
    def change(metadata):
        metadata["0.weight"] = json.dumps(json.loads(metadata["0.weight"]) | members)

    path = write_with_torchao(tmp_path / "m.safetensors", model(), change)
    with pytest.warns(aiotensor.AiotensorWarning, match=r"'0\.weight'.*flat=True"):
        assert set(PARTS) < (await aiotensor.load(path)).keys()


async def test_what_could_not_be_loaded_is_not_saved(tmp_path):
    weight, odd = model()[0].weight, model("int8-activations")[0].weight
    odd.act_quant_kwargs.granularity = ao.PerGroup(8)  # a class that is not on torchao's list
    for state, options, message in [
        ({"w": odd}, {}, "'w' is a Int8Tensor that torchao cannot flatten"),
        ([weight], {}, "not under a string key"),
        ({"w": weight, "_w_scale": INPUT}, {}, "needs the name '_w_scale'"),
        ({"w": weight}, {"metadata": {"w": "note"}}, "metadata key 'w' is needed"),
        ({"w": weight}, {"transform": lambda _, tensor: tensor}, "transform cannot apply"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            await aiotensor.save(state, tmp_path / "m.safetensors", **options)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["m.aiot", "m.safetensors"])
async def test_a_bitsandbytes_4bit_state_dict_stays_exact(tmp_path, name):
    layers = pytest.importorskip("bitsandbytes.nn")
    state = layers.Linear4bit(64, 32, quant_type="nf4").to("cpu").state_dict()
    assert "weight.quant_state.bitsandbytes__nf4" in state
    await aiotensor.save(state, tmp_path / name)
    loaded = await aiotensor.load(tmp_path / name)
    torch.testing.assert_close(dict(loaded), dict(state), rtol=0, atol=0)
    with pytest.warns(aiotensor.AiotensorWarning, match="casts the scales"):
        await aiotensor.load(tmp_path / name, dtype="bfloat16")
    with pytest.warns(aiotensor.AiotensorWarning, match="casts the scales"):
        await aiotensor.convert(tmp_path / name, tmp_path / "copy.aiot", dtype="bfloat16")


async def test_the_golden_file_loads_and_names_its_feature(monkeypatch):
    weight = (await aiotensor.load(GOLDEN))["layer.weight"]
    assert type(weight) is ao.Int8Tensor
    assert weight.dequantize().tolist() == [[0.5, -1.0], [6.0, 8.0]]
    monkeypatch.setattr(reader, "_KNOWN_FEATURES", reader._KNOWN_FEATURES - {"torchao"})
    with pytest.raises(aiotensor.FormatError, match="requires 'torchao'"):
        await aiotensor.load(GOLDEN)
