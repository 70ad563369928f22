"""Objects in a `torch.save` file whose classes are not understood, and the tensors inside them."""

import collections
import enum
import io

import pytest
import torch
from torch import nn

from aiotensor import AiotensorWarning, Placeholder, sync
from tests.support.compare import assert_same
from tests.support.torch_files import torch_saved

LAYOUTS = pytest.mark.parametrize(("is_zip", "protocol"), [(True, 2), (False, 2), (True, 5)])
WEIGHT = torch.arange(4.0)


def load(data, **options):
    return sync.load(io.BytesIO(data), **options)


def network():
    shared = nn.Linear(2, 2, bias=False)
    return nn.Sequential(shared, nn.Sequential(nn.BatchNorm1d(2), nn.ReLU()), shared)


class Thing:
    def __init__(self, **attributes):
        vars(self).update(attributes)


class Slotted:
    __slots__ = ("weight",)


class Packed:
    def __getstate__(self):
        return [WEIGHT, 3]


class Attributes(dict):
    pass


class Ordered(collections.OrderedDict):
    pass


class Items(list):
    pass


class Pair(tuple):
    pass


class Tags(set):
    pass


Point = collections.namedtuple("Point", "x y")


@LAYOUTS
def test_a_module_has_the_names_of_its_state_dict(is_zip, protocol):
    module = network()
    data = torch_saved(
        {"epoch": 3, "model": module, "ema": module}, is_zip, pickle_protocol=protocol
    )
    state = module.state_dict()
    expected = {f"{root}.{name}": state[name] for root in ("model", "ema") for name in state}
    assert_same(load(data, flat=True), expected)
    assert_same(load(data, root="ema"), state)
    assert_same(load(data, root="ema.1.0"), module[1][0].state_dict())
    placeholder = load(data)["ema"]
    assert placeholder.name == "torch.nn.modules.container.Sequential"
    assert_same(placeholder.contents, state)


def test_a_whole_module_fills_a_module_and_converts():
    module, filled = network(), network()
    file = io.BytesIO(torch_saved(module))
    sync.load_into(filled, file)
    assert_same(filled.state_dict(), module.state_dict())
    assert sync.verify(file).checked == list(module.state_dict())
    with pytest.raises(TypeError, match=r"container\.Sequential.*flat=True"):
        sync.convert(file, io.BytesIO())
    sync.convert(file, converted := io.BytesIO(), flat=True)
    assert_same(load(converted.getvalue()), dict(module.state_dict()))


def test_a_traced_module_has_the_names_of_its_state_dict():
    module = torch.fx.symbolic_trace(network())
    assert_same(load(torch_saved(module), flat=True), dict(module.state_dict()))


def test_tensors_outside_a_state_dict_are_named_in_a_warning():
    module = network()
    module[1].stride = torch.ones(3)
    module.register_buffer("cache", nn.Buffer(torch.ones(2)), persistent=False)
    tagged = torch.ones(1)
    tagged.scale = torch.ones(5)
    with pytest.warns(AiotensorWarning) as caught:
        loaded = load(torch_saved({"model": module, "tagged": tagged}), flat=True)
    assert len(loaded) == len(module.state_dict()) + 1
    for name in ("'model.1.stride'", "'model.cache'", "'tagged.scale'"):
        assert name in str(caught[0].message)


@pytest.mark.parametrize("protocol", [2, 5])
def test_tensors_in_other_objects_have_names(protocol):
    slotted = Slotted()
    slotted.weight = WEIGHT
    state = {"thing": Thing(decay=0.9, shadow=[WEIGHT], inner=Thing(net=nn.PReLU()))}
    data = torch_saved(state | {"slotted": slotted, "packed": Packed()}, pickle_protocol=protocol)
    names = ["thing.shadow.0", "thing.inner.net.weight", "slotted.weight", "packed.state.0"]
    assert list(load(data, flat=True)) == names
    thing = load(data, dtype="float16")["thing"]
    assert thing.name.endswith(".Thing") and thing.contents["decay"] == 0.9
    assert_same(thing.contents["shadow"], [WEIGHT.half()])


def test_an_optimizer_that_was_pickled_whole():
    module = nn.PReLU()
    optimizer = torch.optim.SGD(module.parameters(), momentum=0.9)
    module(-WEIGHT).sum().backward()
    optimizer.step()
    contents = load(torch_saved(optimizer)).contents
    [parameter] = contents["param_groups"][0]["params"]
    assert_same(contents["state"][parameter], optimizer.state[module.weight])


@pytest.mark.parametrize("protocol", [1, 2, 5])
def test_subclasses_of_containers_keep_their_items(protocol):
    attributes = Attributes(w=WEIGHT)
    attributes.__dict__ = attributes
    state = [attributes, Ordered(w=WEIGHT), Items([WEIGHT]), Pair([WEIGHT]), Point(1, WEIGHT)]
    expected = [{"w": WEIGHT}, collections.OrderedDict(w=WEIGHT), [WEIGHT], (WEIGHT,), (1, WEIGHT)]
    *loaded, top, tags = load(
        torch_saved([*state, WEIGHT.max(0), Tags("a")], pickle_protocol=protocol)
    )
    assert_same(loaded, expected)
    assert_same(top, tuple(WEIGHT.max(0)))
    assert tags.contents == {"args": (["a"],)}  # the pickle does not show that this is a set


def test_objects_that_refer_to_each_other_do_not_block_the_weights():
    things = [Thing() for _ in range(30)]
    for thing in things:
        thing.neighbours = list(things)
    chain = None
    for _ in range(120):
        chain = Thing(next=chain)
    module = network()
    module.__dict__["owner"] = trainer = Thing(graph=things, chain=chain, model=module)
    loaded = load(torch_saved({"trainer": trainer, "model": module, "dtype": torch.int8}))
    assert isinstance(loaded["trainer"], Placeholder) and loaded["dtype"] is torch.int8
    assert_same(loaded["model"].contents, module.state_dict())


class Split(enum.Enum):
    TRAIN = 1
    TEST = "test"


def test_keys_that_are_shapes_or_enum_members_give_distinct_flat_names():
    state = {
        "masks": {torch.Size([1]): WEIGHT + 1, torch.Size([2, 3]): WEIGHT + 2},
        "meter": Thing(sums={Split.TRAIN: WEIGHT + 3, Split.TEST: WEIGHT + 4}),
    }
    expected = {
        "masks.(1,)": WEIGHT + 1,
        "masks.(2, 3)": WEIGHT + 2,
        f"meter.sums.<{__name__}.Split(1)>": WEIGHT + 3,
        f"meter.sums.<{__name__}.Split('test')>": WEIGHT + 4,
    }
    assert_same(load(torch_saved(state), flat=True), expected)
