"""Submodules that load themselves: how that combines with the options of `load_into`."""

import io
import threading

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.testing._internal.two_tensor import TwoTensor

import aiotensor
from harness.ranks import run_ranks
from tests.modules import zoo
from tests.modules.zoo import ZOO, copy_of_state, torch_file
from tests.support.compare import assert_same
from tests.support.forge import saved


def saved_file(state, **options):
    return io.BytesIO(saved(state, **options))


def pair(layer):
    """Return the state of a model with one layer of the zoo, and a model that can load it."""
    source, module = (nn.Sequential(zoo.linear(), build()) for build in ZOO[layer])
    return source.state_dict(), module


@pytest.mark.parametrize("layer", ["renamed", "swapping", "lazy_linear", "metric"])
async def test_the_other_layers_are_still_streamed(layer):
    state, module = pair(layer)
    seen = []

    def progress(done, total):
        seen.append(torch.equal(module[0].weight, state["0.weight"]))

    await aiotensor.load_into(module, saved_file(state), progress=progress)
    assert seen[-1]  # the last report comes before the commit


@pytest.mark.parametrize("layer", ["old_weight_norm", "spectral_norm", "wrapped_plain"])
async def test_torchs_own_hooks_keep_the_early_check(layer):
    state, module = pair(layer)
    del state["1.bias"]
    with pytest.raises(aiotensor.MismatchError, match=r"'1\.bias' is missing") as raised:
        await aiotensor.load_into(module, saved_file(state))
    assert not hasattr(raised.value, "changed")


async def test_verify_knows_the_old_names_of_weight_norm_and_says_that_it_runs_no_hooks():
    state, module = pair("old_weight_norm")
    await aiotensor.load_into(module, saved_file(state))
    report = await aiotensor.verify(saved_file(state), module=module)
    assert "1.parametrizations.weight.original0" in report.checked
    state, module = pair("swapping")
    await aiotensor.load_into(module, saved_file(state))
    with pytest.raises(aiotensor.MismatchError, match="does not run the load hooks of '1'"):
        await aiotensor.verify(saved_file(state), module=module)


@pytest.mark.parametrize("layer", ["metric", "list_metric", "fake_quantize", "lazy_linear"])
async def test_verify_compares_what_a_layer_loads_itself(layer):
    state, module = pair(layer)
    module[0].load_state_dict({name: state[f"0.{name}"] for name in ("weight", "bias")})
    with pytest.raises(aiotensor.MismatchError, match=r"'1\."):
        await aiotensor.verify(saved_file(state), module=module)
    report = await aiotensor.load_into(module, saved_file(state))
    checked = await aiotensor.verify(saved_file(state), module=module)
    assert sorted(checked.checked) == sorted(report.loaded) == sorted(state)


async def test_the_oldest_layout_of_spectral_norm():
    source = zoo.used(zoo.spectral_norm)()
    state = dict(source.state_dict()) | {"weight": source.weight.detach()}
    del state["weight_v"]
    module, reference = zoo.spectral_norm(), zoo.spectral_norm()
    reference.load_state_dict(state)
    await aiotensor.load_into(module, saved_file(state))
    assert_same(copy_of_state(module), copy_of_state(reference))


async def test_options_apply_before_the_hooks_and_versions_follow_a_rename():
    source = nn.ModuleDict({"old": zoo.Versioned(3, 6), "other": zoo.linear()})
    module = nn.ModuleDict({"new": zoo.Versioned(3, 3)})
    await aiotensor.load_into(
        module,
        saved_file({"model": source.state_dict()}),
        root="model",
        select="old.*",
        slices=lambda name, info: slice(3),
        rename=lambda name: name.replace("old", "new"),
        transform=lambda name, tensor: -tensor,
    )
    assert_same(module.new.weight.detach(), -source.old.weight.detach()[:3])


async def test_a_layer_that_is_not_selected_is_left_alone():
    module = nn.Sequential(zoo.linear(), zoo.linear())
    module[1].register_load_state_dict_pre_hook(lambda _, state, *rest: state["1.weight"])
    report = await aiotensor.load_into(module, saved_file(module), select="0.*")
    assert report == aiotensor.LoadReport(["0.weight", "0.bias"], [], [])


@pytest.mark.parametrize("atomic", [False, True])
@pytest.mark.parametrize("layer", ["renamed", "swapping", "tied_to_custom", "lazy_batch_norm"])
async def test_a_meta_layer_becomes_real(layer, atomic):
    state, reference = pair(layer)
    with torch.device("meta"):
        module = nn.Sequential(zoo.linear(), ZOO[layer][1]())
    reference.load_state_dict(state)
    report = await aiotensor.load_into(module, saved_file(state), atomic=atomic)
    assert_same(copy_of_state(module), copy_of_state(reference))
    assert sorted(report.loaded) == sorted(reference.state_dict()) and not report.missing
    assert len(list(module.parameters())) == len(list(reference.parameters()))


async def test_a_meta_tensor_that_no_code_fills_stays_meta():
    def keep_the_bias(module, state, prefix, *_):
        state.setdefault("bias", module.bias)

    for hook in (lambda *_: None, keep_the_bias):
        with aiotensor.empty_weights():
            module = zoo.Renamed(3, 3)
        module.register_load_state_dict_pre_hook(hook)
        file = saved_file({"gamma": torch.zeros(3, 3)})
        report = await aiotensor.load_into(module, file, strict=False, dtype="bfloat16")
        assert report == aiotensor.LoadReport(["weight"], ["bias"], [])
        assert_same(module.weight.detach(), torch.zeros(3, 3, dtype=torch.bfloat16))
        assert module.bias.is_meta


@pytest.mark.parametrize("atomic", [False, True])
async def test_a_hook_that_raises(atomic):
    layers = ["plain", "channel_observer", "lazy_linear", "list_metric", "plain"]
    source, module = (nn.Sequential(*(ZOO[name][side]() for name in layers)) for side in (0, 1))
    module[4].register_load_state_dict_pre_hook(lambda *_: 1 / 0)
    before = copy_of_state(module)
    with pytest.raises(ZeroDivisionError) as raised:
        await aiotensor.load_into(module, saved_file(source), atomic=atomic)
    if atomic:
        assert raised.value.changed == []
        assert_same(copy_of_state(module), before)
    else:
        assert {"0.weight", "1.min_val", "2.weight", "3.value"} < set(raised.value.changed)


async def test_hooks_run_once_and_under_the_lock():
    module, lock, calls = zoo.linear(), threading.Lock(), []
    module.register_load_state_dict_pre_hook(lambda *_: calls.append(("pre", lock.locked())))
    module.register_load_state_dict_post_hook(lambda *_: calls.append(("post", lock.locked())))
    await aiotensor.load_into(module, saved_file(zoo.linear()), atomic=True, lock=lock)
    assert calls == [("pre", True), ("post", True)]


async def test_names_that_a_post_hook_does_not_excuse_leave_the_module_unchanged():
    module = nn.Sequential(zoo.excusing(), zoo.linear())
    before = copy_of_state(module)
    state = {"0.weight": torch.ones(3, 3), "1.weight": torch.ones(3, 3)}
    with pytest.raises(aiotensor.MismatchError) as raised:
        await aiotensor.load_into(module, saved_file(state))
    assert raised.value.missing == ["1.bias"]
    assert_same(copy_of_state(module), before)


async def test_a_models_own_load_state_dict_is_called():
    class Unwrapping(nn.Linear):
        def load_state_dict(self, state):
            super().load_state_dict({name.removeprefix("module."): t for name, t in state.items()})

    source, module = nn.ModuleDict({"module": zoo.linear()}), Unwrapping(3, 3)
    report = await aiotensor.load_into(module, saved_file(source))
    assert report == aiotensor.LoadReport(["weight", "bias"], [], [])
    assert_same(copy_of_state(module), copy_of_state(source.module))
    with pytest.raises(aiotensor.MismatchError, match="size mismatch for weight"):
        await aiotensor.load_into(Unwrapping(2, 3), saved_file(source))


async def test_a_hooked_layer_in_inference_mode_with_a_non_persistent_buffer():
    def build():
        module = zoo.Renamed(3, 3)
        module.register_buffer("angles", torch.rand(2), persistent=False)
        return module

    source = build()
    with torch.inference_mode():
        module = build()
    await aiotensor.load_into(module, saved_file(source, non_persistent=True))
    assert torch.equal(module.angles, source.angles) and torch.equal(module.weight, source.weight)


async def test_a_state_dict_hook_that_casts_a_parameter():
    def halve(module, state, prefix, metadata):
        state["weight"] = state["weight"].half()

    source, module = zoo.linear(), zoo.linear()
    for layer in (source, module):
        layer.register_state_dict_post_hook(halve)
    await aiotensor.load_into(module, saved_file(source))
    assert_same(module.weight.detach(), source.weight.detach().half().float())
    assert not (await aiotensor.verify(saved_file(source), module=module)).unchecked


async def test_a_tensor_subclass_copies_its_value_itself():
    module, source = zoo.linear(), zoo.linear()
    module.weight = weight = nn.Parameter(TwoTensor(torch.zeros(3, 3), torch.zeros(3, 3)))
    with pytest.raises(aiotensor.MismatchError, match="'bias' is missing"):
        await aiotensor.load_into(module, saved_file(source), rename={"bias": "b"}, atomic=True)
    assert not weight.a.any() and not weight.b.any()
    await aiotensor.load_into(module, saved_file(source))
    assert module.weight is weight
    assert torch.equal(weight.a, source.weight) and torch.equal(weight.b, source.weight)


async def test_a_sparse_buffer():
    def build():
        module = zoo.linear()
        module.register_buffer("edges", torch.rand(3, 3).round().to_sparse())
        return module

    torch.manual_seed(0)
    source, module = build(), build()
    file = torch_file(source.state_dict())
    await aiotensor.load_into(module, file)
    assert torch.equal(module.edges.to_dense(), source.edges.to_dense())
    assert "edges" in (await aiotensor.verify(file, module=module)).checked
    report = await aiotensor.load_into(zoo.linear(), file, strict=False)
    assert report.unexpected == ["edges"]


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")
async def test_a_dynamically_quantized_model():
    def build():
        return torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(8, 8)))

    source, module, x = build(), build(), torch.rand(2, 8)
    file = torch_file(source.state_dict())
    with pytest.raises(aiotensor.MismatchError, match="has other values"):
        await aiotensor.verify(file, module=module)
    await aiotensor.load_into(module, file)
    assert torch.equal(module(x), source(x))
    assert not (await aiotensor.verify(file, module=module)).unchecked


def bitsandbytes_model(kind, width=64, device="cpu"):
    layers = pytest.importorskip("bitsandbytes").nn
    if kind == "8bit":
        layer = layers.Linear8bitLt(64, width, has_fp16_weights=False)
    else:
        layer = layers.Linear4bit(64, width, quant_type=kind, compress_statistics=kind == "nf4")
    module = nn.Sequential(layer, nn.LayerNorm(width))
    return module.to(device) if device else module  # moving a layer is what quantizes it


@pytest.mark.parametrize("atomic", [False, True])
@pytest.mark.parametrize("kind", ["8bit", "nf4", "fp4"])
async def test_bitsandbytes_layers_get_their_scales(kind, atomic):
    source, module, x = bitsandbytes_model(kind), bitsandbytes_model(kind), torch.rand(2, 64)
    address, file = module[0].weight.data_ptr(), saved_file(source)
    report = await aiotensor.load_into(module, file, atomic=atomic)
    assert sorted(report.loaded) == sorted(source.state_dict())
    assert_same(copy_of_state(module), copy_of_state(source))
    assert not (await aiotensor.verify(file, module=module)).unchecked
    assert module[0].weight.data_ptr() == address and torch.equal(module(x), source(x))


async def test_a_4bit_checkpoint_fills_a_layer_that_is_not_quantized_yet():
    source, x = bitsandbytes_model("nf4"), torch.rand(2, 64)
    with aiotensor.empty_weights():
        empty = bitsandbytes_model("nf4", device=None)
    for module in (bitsandbytes_model("nf4", device=None), empty):
        await aiotensor.load_into(module, saved_file(source, format="safetensors"))
        assert torch.equal(module(x), source(x))


@pytest.mark.parametrize("kind", ["8bit", "nf4"])
async def test_a_failed_atomic_load_keeps_the_old_scales(kind):
    module = bitsandbytes_model(kind)
    before = copy_of_state(module)
    stray = bitsandbytes_model(kind).state_dict() | {"0.stray": torch.ones(1)}
    for state in (stray, bitsandbytes_model(kind, width=32)[:1].state_dict()):
        with pytest.raises((aiotensor.MismatchError, RuntimeError)):
            await aiotensor.load_into(module, saved_file(state), select="0.*", atomic=True)
        assert_same(copy_of_state(module), before)


def fill_hooked_shards(url, is_meta):
    def hook(module, state, prefix, *_):
        state["0.bias"] = -state["0.bias"]

    with torch.device("meta" if is_meta else "cpu"):
        module = nn.Sequential(nn.Linear(3, 5))
    module.register_load_state_dict_pre_hook(hook)
    fully_shard(module, mesh=init_device_mesh("cpu", (2,)))
    aiotensor.sync.load_into(module, url, atomic=True)
    with torch.no_grad():
        return module(torch.ones(3)).tolist()


def fill_real_and_meta_shards(rank, url):
    return [fill_hooked_shards(url, is_meta) for is_meta in (False, True)]


def test_a_hook_above_sharded_parameters(path):
    weight, bias = torch.arange(15.0).view(5, 3), torch.arange(5.0)
    aiotensor.sync.save({"0.weight": weight, "0.bias": bias}, path)
    expected = (weight.sum(1) - bias).tolist()
    assert run_ranks(2, fill_real_and_meta_shards, str(path)) == [[expected] * 2] * 2
