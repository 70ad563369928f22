"""Plain data besides tensors: in files from `torch.save`, and through `save` and `convert`."""

import argparse
import collections
import io
import pathlib
import random

import ml_dtypes
import numpy
import pytest
import torch

import aiotensor
from aiotensor import AiotensorWarning, FormatError, LimitError, Placeholder, sync
from tests import golden
from tests.golden import values as golden_values
from tests.support.compare import assert_same
from tests.support.forge import index_of, saved, with_index
from tests.support.torch_files import python2_saved, torch_saved
from tests.support.values import assert_same_values, random_tree

# torch calls its sparse, nested and quantized tensors experimental or deprecated.
pytestmark = pytest.mark.filterwarnings(
    "ignore:.*(beta state|prototype stage|deprecated|invariant checks):UserWarning"
)
WEIGHT = torch.arange(4.0)


def load(data, **options):
    return sync.load(io.BytesIO(data), **options)


def random_trees(seed, **options):
    generator = random.Random(seed)
    return [random_tree(generator, **options) for _ in range(60)]


@pytest.mark.parametrize("seed", range(4))
def test_random_trees_load_as_torch_loads_them_with_weights_only(seed):
    state = random_trees(seed, weights_only=True)
    # torch cannot read a nested tensor back from the legacy layout, so zip is the reference.
    expected = torch.load(io.BytesIO(torch_saved(state)), weights_only=True)
    for is_zip in (True, False):
        assert_same_values(load(torch_saved(state, is_zip)), expected)


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_random_trees_with_numpy_and_library_values_load_as_torch_loads_them(protocol):
    data = torch_saved(random_trees(protocol), pickle_protocol=protocol)
    assert_same_values(load(data), torch.load(io.BytesIO(data), weights_only=False))


@pytest.mark.parametrize("seed", range(4))
def test_random_trees_survive_save_and_convert(seed):
    state = random_trees(seed, storable=True)
    assert_same_values(load(saved(state)), state)
    sync.convert(io.BytesIO(torch_saved(state)), converted := io.BytesIO())
    assert_same_values(load(converted.getvalue()), state)


@pytest.mark.parametrize("write", [saved, torch_saved])
def test_a_scheduler_resumes(write):
    def scheduler():
        optimizer = torch.optim.SGD([torch.nn.Parameter(torch.ones(1))], lr=1)
        return torch.optim.lr_scheduler.MultiStepLR(optimizer, [1.0, 2, numpy.int64(3), 3], 0.5)

    resumed = scheduler()
    resumed.load_state_dict(load(write(scheduler().state_dict())))
    for _ in range(4):
        resumed.optimizer.step()
        resumed.step()
    assert type(resumed.milestones) is collections.Counter
    assert resumed.get_last_lr() == [0.5**4]


@pytest.mark.parametrize("write", [saved, torch_saved])
def test_numpy_random_state_and_bfloat16_arrays(write):
    state = [numpy.random.RandomState(1).get_state(), numpy.ones(2, ml_dtypes.bfloat16)]
    assert_same_values(load(write(state)), state)


def test_strings_and_numpy_values_from_python_2():
    state = {"wé": WEIGHT, "best": numpy.float64(0.731), "mean": numpy.array([0.485, 0.456])}
    assert_same_values(load(python2_saved(state)), state)


def test_tensors_as_keys_and_members():
    key = torch.ones(2)
    data = torch_saved({"params": [key], "state": {key: {"step": WEIGHT}}, "seen": {key}})
    loaded = load(data)
    [parameter] = loaded["params"]
    assert_same(loaded["state"][parameter], {"step": WEIGHT})
    assert parameter in loaded["seen"]
    assert "state.values.0.step" in load(data, flat=True)


def test_keys_are_named_as_they_print():
    state = {torch.float16: WEIGHT, numpy.int64(3): WEIGHT, numpy.float32(0.5): WEIGHT}
    assert list(load(torch_saved(state), flat=True)) == ["torch.float16", "3", "0.5"]


def test_a_large_dict_keyed_by_tuples():
    merges = {(str(n), "b"): n for n in range(5000)}
    assert load(torch_saved(merges)) == merges


def test_a_storage_loads_as_a_tensor():
    assert_same(load(torch_saved(WEIGHT.untyped_storage())), WEIGHT.view(torch.uint8))


def test_options_apply_to_sparse_values_but_never_to_indices_or_scales():
    scales = torch.full((4,), 0.1, dtype=torch.float64)
    quantized = torch.quantize_per_channel(WEIGHT, scales, torch.zeros(4).long(), 0, torch.qint8)
    data = torch_saved({"s": WEIGHT.to_sparse(), "q": quantized})
    loaded = load(data, dtype="bfloat16", transform=lambda _, tensor: tensor * 2)
    assert_same_values(loaded, {"s": (WEIGHT * 2).bfloat16().to_sparse(), "q": quantized})
    with pytest.raises(TypeError, match=r"'s' is a 'torch.sparse'; 'q' is a 'torch.quantized'"):
        sync.convert(io.BytesIO(data), io.BytesIO())


def test_a_sparse_tensor_with_an_index_out_of_range_is_not_created():
    sparse = torch.sparse_coo_tensor([[9]], [1.0], (2,), check_invariants=False)
    with pytest.warns(AiotensorWarning, match=r"'s' is a torch.sparse"):
        loaded = load(torch_saved({"s": sparse}))
    assert loaded["s"].contents["indices"].tolist() == [[9]]


class Reduced:
    """Is pickled as the given call."""

    def __init__(self, *reduced):
        self.reduced = reduced

    def __reduce__(self):
        return self.reduced


NUMPY_SCALAR = numpy.float64(0).__reduce__()[0]
NUMPY_ARRAY = numpy.ones(1).__reduce__()[:2]


@pytest.mark.filterwarnings("ignore::aiotensor.AiotensorWarning")
@pytest.mark.parametrize(
    "odd",
    [
        Reduced(NUMPY_SCALAR, (numpy.dtype("f8"), b"short")),
        Reduced(NUMPY_SCALAR, (numpy.dtype("U1"), b"\xff" * 4)),
        Reduced(NUMPY_SCALAR, (numpy.dtype(object), b"\x01" * 8)),
        Reduced(*NUMPY_ARRAY, (1, (1,), numpy.dtype(object), False, b"\x01" * 8)),
        Reduced(*NUMPY_ARRAY, (1, (1 << 40,), numpy.dtype("f8"), False, b"")),
        Reduced(torch.device, ("abacus",)),
        Reduced(torch.serialization._get_layout, ("torch.hub",)),
        Reduced(set, ([[]],)),
        Reduced(bytearray, (1 << 50,)),
        Reduced(collections.OrderedDict, ([1, 2, 3],)),
        Reduced(pathlib.PurePosixPath, (5,)),
        numpy.ma.array([1]),
    ],
)
def test_an_odd_value_does_not_block_the_weights(odd):
    loaded = load(torch_saved({"odd": odd, "w": WEIGHT}))
    assert isinstance(loaded["odd"], Placeholder)
    assert_same(loaded["w"], WEIGHT)


def test_a_side_value_that_contains_itself_does_not_block_the_weights():
    loop = [1]
    loop.append(loop)
    loaded = load(torch_saved({"loop": loop, "w": WEIGHT}))
    assert loaded["loop"][1].name == "builtins.list"
    assert_same(loaded["w"], WEIGHT)


def test_shared_bytes_cannot_become_many_large_arrays():
    data = bytes(1 << 20)
    state = (1, (len(data),), numpy.dtype("u1"), False, data)
    with pytest.raises(LimitError):
        load(torch_saved([Reduced(*NUMPY_ARRAY, state) for _ in range(500)]))


@pytest.mark.parametrize("format", ["aiot", "safetensors"])
def test_save_lists_every_value_that_it_refuses(format):
    bad = object() if format == "aiot" else {1}
    with pytest.raises(TypeError, match=r"'a' is .*'b\.1' is .*'c\.d' is "):
        saved(
            {"a": bad, "b": [WEIGHT, bad], "c": argparse.Namespace(d=bad, e=WEIGHT)}, format=format
        )


def test_only_a_file_with_such_values_requires_the_feature(tmp_path):
    assert index_of(saved({"w": WEIGHT, "n": [1, numpy.ones(1)]}))["requires"] == []
    assert index_of(saved({"w": WEIGHT, "n": {1}}))["requires"] == ["values"]
    state = {"args": argparse.Namespace(w=WEIGHT, dtype=torch.int8)}
    sync.save(state, path := tmp_path / "model.aiot", max_shard_bytes=1000)
    requires = {file: index_of(file.read_bytes())["requires"] for file in tmp_path.iterdir()}
    assert requires.pop(path) == ["shards", "values"] and list(requires.values()) == [[]]
    assert_same_values(sync.load(path), state)


async def test_create_stores_values(path):
    async with aiotensor.create(path) as writer:
        await writer.write("dtype", torch.float16)
    assert await aiotensor.load(path) == {"dtype": torch.float16}


def test_the_golden_file():
    data = (golden.FOLDER / "v1_values.aiot").read_bytes()
    assert_same_values(load(data, verify="required"), golden_values.checkpoint())
    assert saved(golden_values.checkpoint()) == data


def test_equal_sets_give_equal_bytes():
    # 0 and 8 take the same slot of a small set, so the order of insertion decides their order.
    assert list({0, 8}) != list(set([8, 0]))  # noqa: C405
    assert saved({0, 8}) == saved(set([8, 0]))  # noqa: C405


def value(kind, **parts):
    return ["value", kind, list(parts), list(parts.values())]


INT8 = value("torch.dtype", name="int8")
COLLIDING = [["int", (n * (2**61 - 1)).to_bytes(10, "little")] for n in range(3000)]


@pytest.mark.parametrize(
    ("tree", "requires"),
    [
        (INT8, []),
        (["counter", [], []], []),
        (value("os.system"), ["values"]),
        (["counter", [["list", []]], [1]], ["values"]),
        (["counter", [["tensor", 0]], [1]], ["values"]),
        (["counter", [INT8, INT8], [1, 2]], ["values"]),
        (["counter", [value("set", items=["list", []])], [1]], ["values"]),
        (value("set", items=["list", COLLIDING]), ["values"]),
    ],
)
def test_invalid_nodes_are_refused(tree, requires):
    with pytest.raises(FormatError):
        load(with_index(saved(WEIGHT), tree=tree, requires=requires))


@pytest.mark.parametrize("dtype", ["O8", "|O", "i8,O", ["tuple", ["O", ["tuple", [1]]]]])
def test_bytes_never_become_pointers(dtype):
    node = value("numpy.ndarray", dtype=dtype, shape=["tuple", []], data=b"\x01" * 8)
    with pytest.warns(AiotensorWarning, match="cannot be created"):
        loaded = load(with_index(saved(None), tree=node, requires=["values"]))
    assert isinstance(loaded, Placeholder)


def test_a_namespace_that_is_also_a_dict_saves_as_a_dict():
    class Both(dict, argparse.Namespace):
        pass

    found, expected = io.BytesIO(), io.BytesIO()
    sync.save({"args": Both(mean=WEIGHT)}, found)
    sync.save({"args": {"mean": WEIGHT}}, expected)
    assert found.getvalue() == expected.getvalue()


def test_a_namespace_with_values_in_slots_is_refused():
    class Slotted(argparse.Namespace):
        __slots__ = ("mean",)

    with pytest.raises(TypeError, match="'args' is of type Slotted"):
        sync.save({"args": Slotted(mean=WEIGHT)}, io.BytesIO())
