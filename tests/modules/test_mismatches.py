"""What `load_into` and `verify` say when weights would be wrong, or names do not fit."""

import io
import re
from fractions import Fraction

import pytest
import torch
from torch import nn

import aiotensor
from tests.modules import zoo
from tests.modules.zoo import copy_of_state, torch_file
from tests.support.compare import assert_same
from tests.support.forge import saved


def saved_file(state, **options):
    return io.BytesIO(saved(state, **options))


def deep(layers=100):
    blocks = (nn.Sequential(nn.Linear(2, 3), nn.LayerNorm(3)) for _ in range(layers))
    return nn.ModuleDict({"blocks": nn.ModuleList(blocks)})


def offloaded():
    return nn.Sequential(zoo.linear(), zoo.linear().to("meta"))


async def mismatch(module, file, **options):
    with pytest.raises(aiotensor.MismatchError) as raised:
        await aiotensor.load_into(module, file, **options)
    return raised.value


@pytest.mark.parametrize("layer", [zoo.linear, lambda: zoo.Renamed(3, 3)])
@pytest.mark.parametrize("write", [torch_file, saved_file])
async def test_a_tensor_saved_from_the_meta_device_is_missing(layer, write):
    state = dict(offloaded().state_dict())
    module = nn.Sequential(zoo.linear(), layer())
    before = copy_of_state(module)
    error = await mismatch(module, write(state), atomic=True)
    assert "'1.weight' is missing from the checkpoint: it was saved from the meta" in str(error)
    report = await aiotensor.load_into(module, write(state), strict=False)
    assert report == aiotensor.LoadReport(["0.weight", "0.bias"], ["1.weight", "1.bias"], [])
    assert_same(module[1].weight.detach(), before["1.weight"])
    for parameter in module[1].parameters():
        parameter.detach().zero_()
    with pytest.raises(aiotensor.MismatchError, match="meta device"):
        await aiotensor.verify(write(state), module=module)


async def test_saving_an_offloaded_module_warns():
    for state in (offloaded(), offloaded().state_dict(), {"model": offloaded().state_dict()}):
        with pytest.warns(aiotensor.AiotensorWarning, match=r"1\.bias' without data"):
            await aiotensor.save(state, io.BytesIO())
    await aiotensor.save(offloaded(), io.BytesIO(), select="0.*")


@pytest.mark.parametrize("head", [zoo.linear, lambda: zoo.Renamed(3, 3)])
@pytest.mark.parametrize("mode", ["in place", "atomic", "transform", "meta"])
async def test_different_values_for_tied_tensors(head, mode):
    def build():
        with torch.device("meta" if mode == "meta" else "cpu"):
            return zoo.tied(head)

    options = {"atomic": mode == "atomic"}
    transform = (lambda _, tensor: tensor) if mode == "transform" else None
    state = {"0.weight": torch.ones(3, 3), "1.weight": torch.ones(3, 3), "1.bias": torch.ones(3)}
    module = build()
    await aiotensor.load_into(module, saved_file(state), transform=transform, **options)
    await aiotensor.verify(saved_file(state), module=module)
    state["0.weight"][2, 2] = 5
    module = build()
    with pytest.warns(aiotensor.AiotensorWarning, match=r"ties '0\.weight' to '1\.weight'"):
        await aiotensor.load_into(module, saved_file(state), transform=transform, **options)
    assert_same(module[0].weight.detach(), state["1.weight"])
    with pytest.raises(aiotensor.MismatchError, match=r"'0\.weight' has other values, because"):
        await aiotensor.verify(saved_file(state), module=module)
    await aiotensor.load_into(module, saved_file(state), select="0.*")


@pytest.mark.parametrize("layer", [zoo.linear, lambda: zoo.Renamed(3, 3)])
async def test_a_lenient_load_that_matches_nothing_warns(layer):
    file = saved_file({"net": zoo.linear().state_dict()})
    with pytest.warns(aiotensor.AiotensorWarning, match="loaded nothing.*'net.*root='net'"):
        report = await aiotensor.load_into(layer(), file, strict=False)
    assert report.loaded == []


async def test_tensors_for_a_removed_submodule_are_accepted_with_a_warning():
    module = nn.Sequential(zoo.linear(), zoo.linear())
    file = saved_file(module)
    module[1] = None
    with pytest.warns(aiotensor.AiotensorWarning, match=r"'1\.weight', '1\.bias' for a submodule"):
        assert (await aiotensor.load_into(module, file)).unexpected == []


def renamed(rename):
    return lambda state: {rename(name): tensor for name, tensor in state.items()}


@pytest.mark.parametrize(
    ("wrap", "root", "advice"),
    [
        (renamed("net.{}".format), None, "root='net'"),
        (lambda state: {"model": state, "opt": {"bias": torch.ones(3)}}, None, "root='model'"),
        (lambda state: {"run": {"model": state}}, "run", "root='run.model'"),
        (renamed(lambda name: name.removeprefix("blocks.")), None, "'blocks.' + name"),
        (renamed(lambda name: name.replace("blocks", "h")), None, "rename="),
        (renamed(lambda name: re.sub(r"^(\w+\.\d+)", r"\1.inner", name)), None, "'inner.'"),
        (lambda state: {"net": state | {"head": torch.ones(1)}}, None, "'net' and strict=False"),
    ],
)
async def test_the_suggested_option_fits(wrap, root, advice):
    source, module = deep(), deep()
    file = saved_file(wrap(dict(source.state_dict())))
    error = await mismatch(module, file, root=root)
    assert len(str(error)) < 1500 and "did you mean" not in str(error)
    assert error.missing == list(module.state_dict()) and "400 in all" in str(error)
    suggestion = re.search("the names fit with (.*)", str(error))[1]
    assert advice in suggestion
    await aiotensor.load_into(module, file, **eval(f"dict({suggestion.replace(' and ', ', ')})"))
    assert_same(copy_of_state(module), copy_of_state(source))


async def test_nothing_is_suggested_that_would_not_fit():
    for state in (deep(99).state_dict(), deep().state_dict() | {"blocks.7.0.bias": torch.ones(9)}):
        assert "fit with" not in str(await mismatch(deep(), saved_file({"model": state})))
    both = {"model": deep(2).state_dict(), "ema": deep(2).state_dict()}
    assert re.findall("root=(.*)", str(await mismatch(deep(2), saved_file(both)))) == [
        "'ema'",
        "'model'",
    ]


async def test_a_pickled_object_in_the_way_is_named():
    source = nn.Sequential(zoo.linear())
    file = torch_file({"epoch": 3, "ema": source})
    message = str(await mismatch(nn.Sequential(zoo.linear()), file))
    assert "'ema' is a pickled 'torch.nn.modules.container.Sequential'" in message
    assert "root='ema'" in message
    file = torch_file({"weight": Fraction(1, 3), "bias": torch.ones(3)})
    assert "'weight' is a pickled 'fractions.Fraction'" in str(await mismatch(zoo.linear(), file))


async def test_tensors_that_the_reader_skips_are_reported():
    source = zoo.linear()
    source.stride = torch.ones(2)  # an attribute, which has no place in the state dict
    file = torch_file({"model": source})
    with pytest.warns(aiotensor.AiotensorWarning, match="'stride'"):
        await aiotensor.load_into(zoo.linear(), file, root="model")
    assert "model.stride" in (await aiotensor.verify(file)).unchecked
