"""What is saved loads back exactly: every dtype, layout, tie and kind of tree."""

import collections
import io
import random
import sys

import numpy
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import aiotensor
from aiotensor.format.dtypes import ITEMSIZE
from tests.support.compare import assert_same, raw
from tests.support.forge import saved
from tests.support.samples import DTYPES, MIB, model, noise


async def round_trip(state, *, budget=256 * MIB, **options):
    buffer = io.BytesIO()
    async with aiotensor.Client(max_inflight_bytes=budget) as client:
        await aiotensor.save(state, buffer, client=client)
        return await aiotensor.load(buffer, client=client, **options)


def test_the_dtype_table_has_all_of_torch():
    unquantized = {
        d for d in vars(torch).values() if isinstance(d, torch.dtype) and ".q" not in str(d)
    }
    assert {str(d)[6:]: d.itemsize for d in unquantized}.items() <= ITEMSIZE.items()


async def test_every_dtype_contiguous_and_transposed():
    state = {str(dtype): noise((3, 4), dtype) for dtype in DTYPES}
    state |= {f"{name}.T": tensor.T for name, tensor in state.items()}
    assert_same(await round_trip(state), state)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
async def test_many_small_tensors_are_exact_and_each_ordinary(dtype):
    shapes = [(), (3,), (5, 1, 7), (2047,)] + [(30_000 // dtype.itemsize,)] * 3
    state = {str(n): noise(shape, dtype, seed=n) for n, shape in enumerate(shapes * 15)}
    loaded = await round_trip(state)
    assert_same(loaded, state)
    for name, tensor in loaded.items():
        storage = tensor.untyped_storage()
        assert (storage.nbytes(), storage.resizable()) == (tensor.nbytes, True)
        assert (tensor.stride(), tensor._base) == (state[name].stride(), None)


@pytest.mark.parametrize("budget", [1, 3 * MIB, 256 * MIB])
async def test_a_model_under_any_budget(budget):
    assert_same(await round_trip(model(), budget=budget), model())


@pytest.mark.parametrize(
    "state",
    [
        {},
        [],
        None,
        torch.tensor(1.5),
        {"a": torch.tensor(7), "b": torch.empty(0), "c": torch.ones(2), "d": torch.empty(3, 0)},
        {"": torch.ones(1), "a\n\x1b[0m/é": {0: torch.ones(1), "0": torch.zeros(1), -(2**70): 1}},
        [True, 2**64, -(2**63) - 1, 2**64 - 1, 10**5000, float("nan"), -0.0, float("inf"), b"\0"],
    ],
    ids=lambda state: type(state).__name__,
)
async def test_edges(state):
    assert_same(await round_trip(state), state)


async def test_lazy_conjugates_and_negations():
    conjugate = torch.tensor([5 + 6j]).conj()
    loaded = await round_trip(
        {"z": conjugate, "imag": conjugate.imag, "original": conjugate.conj()}
    )
    assert {name: tensor.tolist() for name, tensor in loaded.items()} == {
        "z": [5 - 6j],
        "imag": [-6.0],
        "original": [5 + 6j],
    }


@pytest.mark.parametrize("budget", [4096, 256 * MIB])
async def test_strided_inputs_are_equal_and_untouched(small_chunks, budget):
    base = noise((6, 5, 40, 30), torch.float32)
    array = numpy.arange(6000, dtype="f8").reshape(60, 100)
    state = {
        "permuted": base.permute(3, 1, 0, 2),
        "stepped": base[::2, 1:, ::3, 5::7],
        "expanded": base[0, 0, 0].expand(50, 7, 30),
        "channels_last": base.contiguous(memory_format=torch.channels_last),
        "lone": base[0, 0, :1, 3],
        "column_major": numpy.asfortranarray(array),
        "big_endian": array.astype(">i4")[::-1, ::3],
        "zero_dim": numpy.array(3, dtype=">u2"),
    }
    before = raw(base), state["big_endian"].tobytes()
    assert_same(await round_trip(state, budget=budget), state)
    assert (raw(base), state["big_endian"].tobytes()) == before


async def test_ties_are_stored_once_and_an_alias_loads_alone():
    embedding = torch.nn.Embedding(1000, 64)
    head = torch.nn.Linear(64, 1000, bias=False)
    head.weight = embedding.weight
    state = torch.nn.ModuleDict({"embed": embedding, "head": head}).state_dict()
    assert len(saved(state)) < 1.1 * embedding.weight.nbytes
    loaded = await round_trip(state)
    assert loaded["head.weight"] is loaded["embed.weight"]
    alone = await round_trip(state, select="head.weight")
    assert_same(alone, {"head.weight": head.weight})


async def test_views_of_one_buffer_are_not_ties():
    flat = torch.arange(100_000.0)
    state = {"a": flat[0:4], "b": flat[4:8], "c": flat[2:6], "d": flat[0:4].view(2, 2)}
    state |= {"e": flat[0:4].view(torch.int32), "f": flat[0:8:2]}
    loaded = await round_trip(state)
    assert_same(loaded, state)
    assert len({tensor.data_ptr() for tensor in loaded.values()}) == len(state)
    assert len(saved(state)) < 1000


async def test_meta_tensors_have_no_data_and_load_as_zeros():
    shared = torch.empty(1000, 1000, device="meta")
    state = {"a": shared, "b": torch.ones(2), "tied": shared.detach(), "c": shared.clone()}
    without_a_zero = getattr(torch, "float8_e8m0fnu", torch.float8_e5m2)
    state["packed"] = torch.empty(3, dtype=without_a_zero, device="meta")
    assert len(saved(state)) < 1000
    loaded = await round_trip(state)
    assert_same(loaded["a"], torch.zeros(1000, 1000))
    assert loaded["tied"] is loaded["a"] is not loaded["c"]
    assert raw(loaded["packed"]) == bytes(3)


async def test_a_training_checkpoint_resumes_exactly():
    def build():
        network = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4))
        optimizer = torch.optim.AdamW(network.parameters())
        return network, optimizer, torch.optim.lr_scheduler.MultiStepLR(optimizer, [2])

    def step(network, optimizer, schedule):
        optimizer.zero_grad()
        network(torch.arange(32.0).view(8, 4).sin()).pow(3).sum().backward()
        optimizer.step()
        schedule.step()

    first, second = build(), build()
    step(*first)
    randomness = [random.getstate(), numpy.random.get_state(), torch.get_rng_state()]
    loaded = await round_trip({"parts": [p.state_dict() for p in first], "random": randomness})
    assert_same(loaded["random"], randomness)
    assert loaded["parts"][0]._metadata == first[0].state_dict()._metadata
    for part, state in zip(second, loaded["parts"], strict=True):
        part.load_state_dict(state)
    for parts in (first, second, first, second):
        step(*parts)
    assert_same(second[0].state_dict(), first[0].state_dict())


async def test_subclasses_of_builtin_values_come_back_as_their_base():
    point = collections.namedtuple("point", "x y")(1, 2)
    state = [torch.__version__, point, collections.defaultdict(int, a=2), numpy.float32(2)]
    expected = [str(torch.__version__), (1, 2), {"a": 2}, numpy.float32(2)]
    assert_same(await round_trip(state), expected)


async def test_loaded_tensors_are_ordinary():
    with torch.inference_mode(), torch.device("meta"):
        inputs = {"made_in_inference": torch.ones(3, device="cpu")}
        loaded = await round_trip(inputs)
    loaded |= await round_trip(model())
    for tensor in loaded.values():
        assert tensor.untyped_storage().nbytes() == tensor.nbytes
        assert tensor.untyped_storage().resizable() and not tensor.is_inference()
        assert sys.getrefcount(tensor) <= 4
        tensor.add_(1).resize_(tensor.numel() * 2)


async def test_a_tensor_over_4_gib(path):
    tensor = torch.zeros(1, dtype=torch.uint8).expand(2**32 + 1).clone()
    tensor[-1], tensor[2**31] = 7, 9
    await aiotensor.save({"big": tensor, "after": torch.ones(2)}, path, durable=False)
    del tensor
    loaded = await aiotensor.load(path)
    path.unlink()
    big = loaded["big"]
    assert (big.numel(), big[-1].item(), big[2**31].item()) == (2**32 + 1, 7, 9)
    assert numpy.count_nonzero(big.numpy()) == 2
    assert loaded["after"].tolist() == [1, 1]


@st.composite
def tensors(draw):
    shape = tuple(draw(st.lists(st.integers(0, 9), max_size=4)))
    tensor = noise(shape, draw(st.sampled_from(DTYPES)), draw(st.integers(0, 9)))
    tensor = tensor.permute(draw(st.permutations(range(len(shape)))))
    return tensor[tuple(slice(None, None, draw(st.integers(1, 2))) for _ in shape)]


trees = st.recursive(
    tensors() | st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.binary(),
    lambda children: (
        st.lists(children)
        | st.lists(children).map(tuple)
        | st.dictionaries(st.text() | st.integers(), children)
        | st.dictionaries(st.text(), children).map(collections.OrderedDict)
    ),
    max_leaves=12,
)


@given(state=trees, budget=st.sampled_from([1, 8192, MIB]))
async def test_any_tree(small_chunks, state, budget):
    assert_same(await round_trip(state, budget=budget), state)
