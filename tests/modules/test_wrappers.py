"""Compiled and parallel models load from, and into, their plain twins."""

import io
import itertools

import pytest
import torch
from torch import nn

import aiotensor
from tests.modules.zoo import torch_file
from tests.support.compare import assert_same
from tests.support.forge import saved


def saved_file(state, **options):
    return io.BytesIO(saved(state, **options))


class Versioned(nn.Linear):
    """Has extra state, and records the version that its loading code is told."""

    _version = 5
    note = version = None

    def get_extra_state(self):
        return {"note": self.note}

    def set_extra_state(self, state):
        self.note = state["note"]

    def _load_from_state_dict(self, state, prefix, metadata, *args):
        self.version = metadata.get("version")
        super()._load_from_state_dict(state, prefix, metadata, *args)


def build():
    return nn.Sequential(nn.Linear(2, 2), Versioned(2, 2), nn.BatchNorm1d(2))


def compiled(model):
    return torch.compile(model, backend="eager")


def parallel(model):
    return nn.DataParallel(model).cpu()


WRAPPERS = {
    "plain": lambda model: model,
    "compiled": compiled,
    "parallel": parallel,
    "layers": lambda model: nn.Sequential(*map(compiled, model)),
    "both": lambda model: compiled(parallel(model)),
    "both, reversed": lambda model: parallel(compiled(model)),
}


def assert_same_weights(model, source):
    assert_same([p.detach() for p in model.parameters()], [p.detach() for p in source.parameters()])


@pytest.mark.parametrize(("stored", "loaded"), list(itertools.permutations(WRAPPERS, 2)))
async def test_any_wrapping_loads_any_other(stored, loaded):
    source = build()
    source[1].note = "kept"
    wrapped = WRAPPERS[stored](source)
    for file in (saved_file(wrapped), torch_file(wrapped.state_dict())):
        target = WRAPPERS[loaded](model := build())
        report = await aiotensor.load_into(target, file)
        assert sorted(report.loaded) == sorted(target.state_dict())
        assert_same_weights(model, source)
        assert (model[1].note, model[1].version) == ("kept", 5)
    await aiotensor.verify(file, module=target)
    model[0].bias.detach().add_(1)
    with pytest.raises(aiotensor.MismatchError, match="other values"):
        await aiotensor.verify(file, module=target)


async def test_distributed_data_parallel(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    store = torch.distributed.HashStore()
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        source, model = build(), build()
        wrapped = nn.parallel.DistributedDataParallel(build())
        await aiotensor.load_into(wrapped, saved_file(source), atomic=True)
        await aiotensor.load_into(model, saved_file({"net": wrapped.state_dict()}), root="net")
        assert_same_weights(model, source)
    finally:
        torch.distributed.destroy_process_group()


async def test_options_see_the_stored_names():
    source, model = build(), build()
    file = saved_file(parallel(source))
    report = await aiotensor.load_into(compiled(model), file, select="module.0.*")
    assert report.loaded == ["_orig_mod.0.weight", "_orig_mod.0.bias"]
    assert_same_weights(model[0], source[0])
    lacking = saved_file({"module.0.weight": source[0].weight})
    with pytest.raises(aiotensor.MismatchError, match=r"'0\.bias' is missing"):
        await aiotensor.load_into(model, lacking, select="module.0.*")
    file = saved_file({"net": source.state_dict()})
    await aiotensor.load_into(compiled(model), file, rename=lambda name: name.removeprefix("net."))
    assert_same_weights(model, source)
    assert model[1].version == 5


async def test_a_nested_dict_and_a_pickled_wrapper():
    source = nn.Sequential(nn.Linear(2, 2))
    nested = saved_file({"module": source.state_dict(), "step": 3})
    for file in (nested, torch_file(parallel(source))):
        await aiotensor.load_into(model := nn.Sequential(nn.Linear(2, 2)), file)
        assert_same_weights(model, source)


def with_namesake():
    """A model whose own names, with or without `module.`, are also those of its submodule."""
    model = nn.Linear(2, 2)
    model.module = nn.Linear(2, 2)
    return model


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize("create", [with_namesake, lambda: nn.ModuleDict({"module": build()})])
async def test_a_submodule_called_module_gets_its_own_weights(create, strict):
    for stored, loaded in itertools.product(["plain", "parallel", "both"], repeat=2):
        source, model = create(), create()
        file = saved_file(WRAPPERS[stored](source))
        await aiotensor.load_into(WRAPPERS[loaded](model), file, strict=strict)
        assert_same_weights(model, source)


async def test_doubtful_names_stay_as_they_are():
    layer = nn.Linear(2, 2)
    file = saved_file(parallel(layer))
    report = await aiotensor.load_into(model := with_namesake(), file, strict=False)
    assert report == aiotensor.LoadReport(["module.weight", "module.bias"], ["weight", "bias"], [])
    assert_same_weights(model.module, layer)
    beside = nn.ModuleDict({"module": layer, "ema": nn.Linear(2, 2)})
    report = await aiotensor.load_into(parallel(nn.Linear(2, 2)), saved_file(beside), strict=False)
    assert report.unexpected == ["ema.weight", "ema.bias"]
    for model, state in [(layer, beside), (nn.ModuleDict({"module": layer}), layer)]:
        with pytest.raises(aiotensor.MismatchError):
            await aiotensor.load_into(model, saved_file(state))


async def test_code_that_handles_wrappers_gets_the_stored_names():
    class Overriding(nn.Linear):
        def load_state_dict(self, state, strict=True):
            return super().load_state_dict({name[7:]: state[name] for name in state}, strict)

    def strip(module, state, *_):
        for name in list(state):
            state[name[len("module.") :]] = state.pop(name)

    source, hooked = nn.Linear(2, 2), nn.Linear(2, 2)
    hooked.register_load_state_dict_pre_hook(strip)
    for model in (Overriding(2, 2), hooked):
        await aiotensor.load_into(model, saved_file(parallel(source)))
        assert_same_weights(model, source)


async def test_other_hooks_get_the_names_of_the_module():
    def upgrade(module, state, prefix, *_):
        state[f"{prefix}weight"] = state.pop(f"{prefix}kernel")

    source = nn.Linear(2, 2)
    for level, wrapper in [("module.", "plain"), ("", "compiled")]:
        model, calls = nn.Linear(2, 2), []
        model.register_load_state_dict_pre_hook(upgrade)
        model.register_load_state_dict_post_hook(lambda *_, calls=calls: calls.append("post"))
        file = saved_file({f"{level}kernel": source.weight, f"{level}bias": source.bias})
        await aiotensor.load_into(WRAPPERS[wrapper](model), file)
        assert_same_weights(model, source)
        assert calls == ["post"]
