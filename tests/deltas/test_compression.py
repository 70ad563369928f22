"""`compress=True`, and every way of reading through the codec."""

import io
import struct

import pytest
import torch
import zstandard
from hypothesis import given, settings
from hypothesis import strategies as st

import aiotensor
from aiotensor import FormatError, IntegrityError, sync
from aiotensor.format import codec
from harness.ranks import run_ranks
from tests import golden
from tests.deltas.states import KEY, module_of, save_chain, state_of, versions, weights
from tests.support.compare import assert_same, raw
from tests.support.forge import index_of, saved, with_index
from tests.support.samples import DTYPES, MIB, flipped, noise

URL = "test://model"


def test_weights_shrink_and_noise_is_stored_as_it_is():
    assert len(saved(weights(), compress=True)) < 0.69 * len(saved(weights()))
    state = {"noise": noise(MIB, torch.int16)}
    file = saved(state, compress=True)
    assert raw(state["noise"]) in file and index_of(file)["encodings"] == bytes(2)


@pytest.mark.parametrize("key", [None, KEY])
async def test_round_trip_on_every_store(folder, key):
    state, url = weights() | golden.checkpoint(), f"{folder}/model.aiot"
    receipt = await aiotensor.save(state, url, compress=True, key=key, files=golden.FILES)
    assert receipt.nbytes < 3 * MIB
    assert_same(await aiotensor.load(url, key=key, verify="required"), state)
    async with aiotensor.open(url, key=key) as checkpoint:
        assert {name: await checkpoint.read_file(name) for name in golden.FILES} == golden.FILES


@settings(max_examples=40)
@given(st.sampled_from(DTYPES), st.integers(0, 3000), st.integers(0, 255), st.integers(0, 9))
def test_any_bits_come_back(dtype, count, mask, seed):
    bits = noise(count * dtype.itemsize, seed=seed) & (1 if dtype == torch.bool else mask)
    state = {"a": bits.view(dtype) if count else torch.empty(0, dtype=dtype)}
    assert_same(sync.load(io.BytesIO(saved(state, compress=True))), state)


@pytest.fixture(scope="module", params=["compressed", "delta", "encrypted shards and deltas"])
def coded(request, nginx):
    """The path and the URL of a coded checkpoint, its state, and the options that open it."""
    folder, states = nginx.root / request.param.replace(" ", "-"), versions(3)
    options = {"key": KEY} if "encrypted" in request.param else {}
    if request.param == "compressed":
        sync.save(states[2], folder / "2.aiot", compress=True)
    elif request.param == "delta":
        save_chain(folder, states)
    else:
        sync.save(states[0], folder / "0.aiot", compress=True, max_shard_bytes=MIB, **options)
        for n in (1, 2):
            sync.save(states[n], folder / f"{n}.aiot", base=folder / f"{n - 1}.aiot", **options)
    return folder / "2.aiot", f"{nginx.url}/{folder.name}/2.aiot", states[2], options


async def test_every_way_of_reading(coded):
    path, url, state, options = coded
    for extra in ({}, {"verify": False}, {"mmap": not options}):
        assert_same(await aiotensor.load(path, **options, **extra), state)
    async with aiotensor.Client(max_inflight_bytes=4 * MIB) as client:
        options = options | {"client": client}
        cast = await aiotensor.load(url, dtype=torch.float32, **options)
        assert_same(cast, {name: tensor.float() for name, tensor in state.items()})
        rows = slice(MIB - 5, None, 3)
        sliced = await aiotensor.load(url, select="embed", slices={"embed": rows}, **options)
        assert_same(sliced["embed"], state["embed"][rows])
        async with aiotensor.open(url, **options) as checkpoint:
            assert_same(await checkpoint.get("norm"), state["norm"])
            streamed = {name: tensor async for name, tensor in checkpoint.stream()}
            assert_same({name: streamed[name] for name in state}, state)
        for atomic in (False, True):
            module = module_of(weights(seed=9))
            await aiotensor.load_into(module, url, atomic=atomic, **options)
            assert_same(state_of(module), state)
        assert (await aiotensor.verify(url, **options)).checked == list(state)
        assert (await aiotensor.verify(url, module=module, **options)).checked == list(state)


def test_convert_flattens_and_diff_sees_no_difference(coded, path):
    source, _, state, options = coded
    sync.convert(source, path, new_key=None, **options)
    assert path.read_bytes() == saved(state)
    assert sync.diff(source, path, **options).equal == list(state)


def test_the_cache_serves_the_stored_chunks_and_repairs_them(coded, tmp_path):
    _, url, state, options = coded

    def fetched_nbytes():
        with sync.Client(cache_dir=tmp_path) as client:
            assert_same(sync.load(url, client=client, **options), state)
        return client.stats.bytes_read

    assert fetched_nbytes() > 2 * MIB > 4 * fetched_nbytes()
    files = sorted(
        filter(lambda p: p.is_file(), tmp_path.rglob("*")), key=lambda p: p.stat().st_size
    )
    files[-1].write_bytes(flipped(files[-1].read_bytes(), MIB))
    fetched_nbytes()


def load_on_rank(rank, url, options):
    assert_same(sync.distributed.load(url, **options), versions(3)[2])
    return "same"


def test_ranks_share_the_stored_chunks(coded, web):
    path, _, _, options = coded
    web.files |= {f"/{file.name}": file.read_bytes() for file in path.parent.iterdir()}
    assert run_ranks(2, load_on_rank, f"{web.url}/2.aiot", options) == ["same"] * 2
    assert web.sent_nbytes < 1.5 * sum(map(len, web.files.values()))


async def test_a_slice_fetches_only_its_chunks(store):
    await aiotensor.save(weights(), URL, compress=True)
    await aiotensor.load(URL, select="embed", slices={"embed": slice(MIB, MIB + 9)})
    assert store.read_nbytes < MIB


async def test_create_and_convert_compress(path, tmp_path):
    async with aiotensor.create(path, compress=True) as writer:
        for name, tensor in weights().items():
            await writer.write(name, tensor)
    copy = await aiotensor.convert(path, tmp_path / "copy.aiot", compress=True)
    assert writer.receipt.nbytes == path.stat().st_size == copy.nbytes < 3 * MIB
    assert_same(await aiotensor.load(copy.url), weights())


@pytest.mark.parametrize("option", ["compress", "base"])
def test_other_formats_refuse(tmp_path, option):
    value = True if option == "compress" else tmp_path / "base.aiot"
    with pytest.raises(ValueError, match=option):
        sync.save(weights(100), tmp_path / "model.safetensors", **{option: value})
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("key", [None, KEY])
async def test_damage_never_gives_wrong_values(store, key):
    state = {"a": weights()["norm"], "zeros": torch.zeros(40_000, dtype=torch.int16)}
    file = saved(state, compress=True, key=key)
    (index_offset,) = struct.unpack_from("<Q", file, len(file) - 64)
    module, errors = module_of(before := {n: torch.ones_like(t) for n, t in state.items()}), 0
    async with aiotensor.Client() as client:
        for position in range(16, index_offset, 3):
            store.objects[URL] = flipped(file, position, position % 8)
            try:
                await aiotensor.load_into(module, URL, atomic=True, key=key, client=client)
            except IntegrityError as error:
                assert "damaged" in str(error)
                assert_same(state_of(module), before)
                errors += 1
            else:  # a zstd frame has a few bits that mean nothing
                assert not key
                assert_same(state_of(module), state)
                module = module_of(before)
    assert errors > index_offset / 3 - 12


def test_a_frame_cannot_claim_more_than_its_chunk():
    frame = zstandard.compress(bytes(64 * MIB))
    with pytest.raises(IntegrityError, match="malformed"):
        stored = memoryview(struct.pack("<I", len(frame)) + frame)
        codec.decompress(stored, memoryview(bytearray(MIB)), 1)


@pytest.mark.parametrize(
    "members",
    [
        {"encodings": b"\x02"},
        {"encodings": b"\x00"},
        {"encodings": b"\x09"},
        {"encodings": b""},
        {"sizes": [-1]},
        {"origins": [0, 0]},
        {"requires": []},
        {"requires": ["delta"]},
        {"tensors": [["uint8", [1 << 30], 0, "tensor"]], "chunk_nbytes": 1 << 30},
        {"tensors": [["uint8", [MIB], 0, "tensor"]]},
        {"tensors": [["uint8", [4000], 16, "tensor"]]},
    ],
)
def test_an_impossible_index_is_refused(members):
    file = saved({"a": torch.zeros(4000, dtype=torch.uint8)}, compress=True)
    with pytest.raises(FormatError):
        sync.load(io.BytesIO(with_index(file, **members)))
