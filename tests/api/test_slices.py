"""The options `slices`, `rename`, `transform`, `mmap` and `framework`."""

import io
import subprocess
import sys

import ml_dtypes
import numpy
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import aiotensor
from aiotensor.format import checksums
from aiotensor.format.view import View
from aiotensor.pipeline.load import plan
from tests.support.compare import assert_same, raw
from tests.support.forge import saved
from tests.support.samples import MIB, NOT_IN_THIS_TORCH, PACKED, blocks, flipped, model, noise

URL = "test://model"
ALL = slice(None)
_bound = st.none() | st.integers(-14, 14)
_slice = st.builds(slice, _bound, _bound, st.none() | st.integers(1, 5))


@given(
    st.lists(st.tuples(st.integers(0, 12), _slice), max_size=3),
    st.sampled_from([torch.uint8, torch.float32, torch.complex128, PACKED]),
    st.sampled_from([{}, {"key": bytes(32)}]),
    st.booleans(),
)
def test_a_slice_equals_torchs(dimensions, dtype, key, verify):
    tensor = noise(tuple(length for length, _ in dimensions), dtype)
    index = tuple(part for _, part in dimensions)
    with (
        pytest.MonkeyPatch.context() as patch,
        aiotensor.sync.Client(max_inflight_bytes=4096) as client,
    ):
        patch.setattr(checksums, "CHUNK_NBYTES", 64)
        patch.setattr(plan, "_MERGED_GAP_NBYTES", 0)
        patch.setattr(plan, "_STRIDED_GAP_NBYTES", 0)
        file = io.BytesIO(saved({"w": tensor}, **key))
        loaded = aiotensor.sync.load(file, slices={"w": index}, verify=verify, client=client, **key)
    assert_same(loaded, {"w": tensor[index]})


@given(st.lists(st.tuples(st.integers(1, 5), st.integers(0, 30)), max_size=3), st.data())
def test_a_view_within_a_range_has_each_of_its_elements_once(dimensions, data):
    view = View(3, tuple(n for n, _ in dimensions), tuple(stride for _, stride in dimensions))
    start, stop = sorted(data.draw(st.tuples(*[st.integers(0, view.span + 5)] * 2)))
    numbers = torch.arange(1000)
    whole = numbers.as_strided(view.shape, view.strides, view.offset)
    seen = torch.zeros(view.shape, dtype=torch.int64)
    for corner, part in view.within(start, stop, (0,) * len(view.shape)):
        box = tuple(slice(at, at + n) for at, n in zip(corner, part.shape, strict=True))
        assert torch.equal(whole[box], numbers.as_strided(part.shape, part.strides, part.offset))
        seen[box] += 1
    assert torch.equal(seen, ((start <= whole) & (whole < stop)).long())
    runs = list(view.runs(data.draw(st.integers(0, 10))))
    assert all(any(a <= element < b for a, b in runs) for element in whole.flatten().tolist())


@pytest.mark.parametrize("key", [None, bytes(32)])
async def test_rows_cost_their_bytes_and_two_chunks_and_columns_few_requests(store, key):
    tensor = noise((4001, 2500), torch.float32)
    await aiotensor.save({"w": tensor}, URL, key=key)
    async with aiotensor.open(URL, key=key) as checkpoint:
        store.reads.clear()
        assert_same(await checkpoint.get("w", index=(slice(1001, 2002),)), tensor[1001:2002])
        assert store.read_nbytes <= tensor[1001:2002].nbytes + 2 * MIB
        store.reads.clear()
        assert_same(await checkpoint.get("w", index=(..., slice(625, 1250))), tensor[:, 625:1250])
        assert len(store.reads) <= 7
        store.reads.clear()
        half = await checkpoint.get("w", index=slice(0, None, 2000), dtype="bfloat16")
        assert_same(half, tensor[::2000].bfloat16())
        assert store.read_nbytes <= 3 * MIB
        store.reads.clear()
        assert (await checkpoint.get("w", index=slice(9000, None))).shape == (0, 2500)
        assert not store.reads


async def test_one_tensor_of_a_thousand_costs_at_most_four_requests(web):
    state = {
        f"model.layers.{n}.self_attn.q_proj.weight": noise(70_000, seed=n) for n in range(1000)
    }
    name = list(state)[500]
    for format in ("aiot", "safetensors"):
        web.files["/model"] = saved(state, format=format)
        web.log.clear()
        assert_same(await aiotensor.load(f"{web.url}/model", select=name), {name: state[name]})
        assert len(web.log) <= 4


async def test_a_slice_is_verified(store):
    await aiotensor.save(model(), URL)
    store.objects[URL] = flipped(store.objects[URL], 4096 + MIB - 1)
    async with aiotensor.open(URL) as checkpoint:
        await checkpoint.get("embed", index=slice(MIB, None))
        with pytest.raises(aiotensor.IntegrityError):
            await checkpoint.get("embed", index=slice(1))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"slices": {"w": (0,)}}, "tuple of slices"),
        ({"slices": {"w": (ALL, ALL)}}, "more dimensions"),
        ({"slices": {"w": slice(None, None, -1)}}, "negative step"),
        ({"slices": {"x": ALL}}, "no tensor is named"),
        ({"rename": {"w": "v"}}, "both 'w' and 'v'"),
        ({"rename": lambda name: None}, "not a name"),
        ({"transform": lambda name, tensor: None}, "not a tensor"),
        ({"framework": "jax"}, "framework"),
        ({"framework": "numpy", "device": "meta"}, "only be on the CPU"),
        ({"mmap": True}, "local file"),
        ({"dtype": numpy.float16}, "torch.dtype"),
        ({"device": "xpu"}, "cannot use"),
    ],
)
async def test_wrong_options(options, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        await aiotensor.load(io.BytesIO(saved({"w": noise(4), "v": noise(4)})), **options)


async def test_options_apply_in_their_order():
    weight = torch.arange(12.0).view(3, 4) / 7
    loaded = await aiotensor.load(
        io.BytesIO(saved({"model": {"a": weight, "b": weight + 1}})),
        root="model",
        select="a",
        slices=lambda name, info: (slice(1, info.shape[0]),) if name == "a" else None,
        rename=str.upper,
        transform=lambda name, tensor: (tensor * 3).T if name == "A" else None,
        dtype=lambda name, info: "float16" if (name, info.shape) == ("A", (4, 2)) else None,
    )
    assert_same(loaded, {"A": (weight[1:] * 3).T.half()})


async def test_a_transform_in_place_meets_each_tied_name_once():
    tied = torch.ones(3)
    file = io.BytesIO(saved({"a": tied, "b": tied, "c": [tied], "step": 1}))
    loaded = await aiotensor.load(file, transform=lambda name, t: t.mul_(3 if name == "c.0" else 2))
    assert_same(loaded, {"a": tied * 2, "b": tied * 2, "c": [tied * 3], "step": 1})
    assert loaded["a"] is loaded["b"]


@pytest.mark.parametrize("suffix", [".aiot", ".safetensors"])
async def test_mmap(path, suffix):
    state = model() | {"none": torch.empty(0), "int": torch.tensor(3)}
    await aiotensor.save(state, path := path.with_suffix(suffix))
    mapped = await aiotensor.load(path, mmap=True)
    assert_same(mapped, state)
    assert not mapped["embed"].untyped_storage().resizable()
    assert_same(
        await aiotensor.load(path, mmap=True, dtype="float64"),
        await aiotensor.load(path, dtype="float64"),
    )
    mapped["norm"].zero_(), state["norm"].zero_()
    assert_same((await aiotensor.load(path))["norm"], model()["norm"])
    await aiotensor.save(mapped, path)
    assert_same(mapped, state)
    assert_same(await aiotensor.load(path, mmap=True, verify=False), state)
    (damaged := path.with_name("damaged")).write_bytes(flipped(path.read_bytes(), MIB))
    with pytest.raises(aiotensor.IntegrityError):
        await aiotensor.load(damaged, mmap=True)


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn", "float8_e8m0fnu", "uint32", "bool"])
@pytest.mark.parametrize("shape", [(), (0, 2), (3, 5)])
async def test_numpy_keeps_every_bit(path, dtype, shape):
    if dtype in NOT_IN_THIS_TORCH:
        pytest.skip("this torch lacks the dtype")
    tensor = noise(shape, getattr(torch, dtype))
    await aiotensor.save({"w": tensor}, path)
    array = (await aiotensor.load(path, framework="numpy"))["w"]
    assert array.dtype == getattr(ml_dtypes, dtype, dtype) and array.flags.writeable
    assert (array.shape, array.tobytes()) == (shape, raw(tensor))
    await aiotensor.save({"w": array.T}, path)
    assert_same(await aiotensor.load(path), {"w": array.T})
    await aiotensor.save({"w": array}, path, framework="numpy")
    assert_same(await aiotensor.load(path), {"w": tensor})
    same = await aiotensor.load(path, framework="numpy", transform=lambda _, array: array.T.T)
    assert_same(same, {"w": array})


def test_paddle(path):
    """Runs in a subprocess, because Paddle's native libraries clash with other formats'."""
    script = """
import sys, paddle, torch, aiotensor
from tests.support.compare import assert_same
from tests.support.samples import noise
names = "bfloat16 float16 float32 float64 int8 int64 uint8 bool complex64 float8_e4m3fn float8_e5m2"
state = {name: noise((3, 5), getattr(torch, name)) for name in names.split()}
state |= {"scalar": torch.tensor(2.0), "none": torch.empty(0, 2)}
aiotensor.sync.save(state, sys.argv[1])
loaded = aiotensor.sync.load(sys.argv[1], framework="paddle")
assert all(isinstance(t, paddle.Tensor) for t in loaded.values())
assert loaded["bfloat16"].dtype == paddle.bfloat16
aiotensor.sync.save(loaded, sys.argv[1])
assert_same(aiotensor.sync.load(sys.argv[1]), state)

layer = paddle.nn.Linear(3, 2)
aiotensor.sync.save(layer.state_dict() | {"t": layer.weight.T}, sys.argv[1], framework="paddle")
loaded = aiotensor.sync.load(sys.argv[1], framework="paddle")
assert (loaded.pop("t").numpy() == layer.weight.numpy().T).all()
other = paddle.nn.Linear(3, 2)
other.set_state_dict(loaded)
assert (other.weight.numpy() == layer.weight.numpy()).all()
"""
    subprocess.run([sys.executable, "-c", script, path], check=True)


async def test_a_stream_takes_the_same_options(store):
    await aiotensor.save(blocks(3, 8), URL)
    async with aiotensor.open(URL) as checkpoint:
        stream = checkpoint.stream(
            slices=lambda *_: slice(2),
            rename=str.upper,
            transform=lambda _, t: t + 1,
            framework="numpy",
        )
        streamed = {name: array async for name, array in stream}
    assert_same(streamed, {n.upper(): t[:2].numpy() + 1 for n, t in blocks(3, 8).items()})


async def test_mapped_tensors_do_not_overlap(path):
    await aiotensor.save(dict.fromkeys("ab", torch.zeros(8)), path)
    options = {"slices": {"a": slice(4)}, "transform": lambda _, tensor: tensor.add_(1)}
    assert_same(
        await aiotensor.load(path, mmap=True, **options), {"a": torch.ones(4), "b": torch.ones(8)}
    )
