"""safetensors files against the `safetensors` package, and damaged files, shards and folders."""

import io
import json

import pytest
import safetensors
import safetensors.torch
import torch

import aiotensor
from aiotensor import FormatError, IntegrityError, LimitError, NotFoundError
from tests import golden
from tests.support.compare import assert_same
from tests.support.forge import safetensors_file, saved
from tests.support.samples import flipped, model, noise

DTYPE_NAMES = (
    "bool uint8 int8 float8_e4m3fn float8_e5m2 float8_e4m3fnuz float8_e5m2fnuz float8_e8m0fnu "
    "float4_e2m1fn_x2 uint16 int16 float16 bfloat16 uint32 int32 float32 uint64 int64 float64 "
    "complex64"
)
STATE = {n: noise((3, 5), getattr(torch, n)) for n in DTYPE_NAMES.split() if hasattr(torch, n)}
STATE |= {"scalar": torch.tensor(2.0), "é\n": torch.empty(3, 0)}


def sorted_by_name(state):
    return dict(sorted(state.items()))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


async def test_what_we_write_loads_in_the_package_and_verifies_here(path):
    state = STATE | model() | {"transposed": STATE["int32"].T, "tie": STATE["int32"]}
    receipt = await aiotensor.save(state, path, metadata={"step": "4"})
    assert (receipt.nbytes, receipt.digest) == (path.stat().st_size, None)
    assert_same(sorted_by_name(safetensors.torch.load_file(path)), sorted_by_name(state))
    assert_same(await aiotensor.load(path, verify="required"), state)
    with safetensors.safe_open(path, "pt") as theirs:
        assert theirs.metadata().items() >= {"step": "4", "format": "pt"}.items()
    async with aiotensor.open(path) as ours:
        assert (ours.format, ours.metadata) == ("safetensors", {"step": "4"})


async def test_what_the_package_writes_loads_unchecked(path):
    safetensors.torch.save_file(STATE, path)
    assert_same(sorted_by_name(await aiotensor.load(path)), sorted_by_name(STATE))
    report = await aiotensor.verify(path)
    assert (report.checked, sorted(report.unchecked)) == ([], sorted(STATE))
    with pytest.raises(IntegrityError, match="no checksums"):
        await aiotensor.load(path, verify="required")


async def test_the_golden_file_verifies():
    loaded = await aiotensor.load(golden.FOLDER / "v1.safetensors", verify="required")
    assert_same(loaded, golden.weights())


async def test_the_format_comes_from_the_content(tmp_path):
    path = tmp_path / "model.aiot"
    await aiotensor.save(STATE, path, format="safetensors")
    assert_same(await aiotensor.load(path), STATE)
    with pytest.raises(FormatError, match="safetensors"):
        await aiotensor.load(path, format="aiot")


async def test_nesting_becomes_flat_names(path):
    await aiotensor.save({"model": {"layers": [torch.ones(1)]}}, path)
    assert list(await aiotensor.load(path)) == ["model.layers.0"]
    assert list(await aiotensor.load(path, root="model")) == ["layers.0"]


@pytest.mark.parametrize(
    ("state", "name"),
    [
        ({"step": 3}, "step"),
        ({"z": torch.ones(1, dtype=torch.complex128)}, "z"),
        ({"m": torch.ones(1, device="meta")}, "m"),
        ({"__metadata__": torch.ones(1)}, "__metadata__"),
        ({"a.b": torch.ones(1), "a": {"b": torch.ones(1)}}, "a.b"),
    ],
)
async def test_what_the_format_cannot_hold_is_refused(path, state, name):
    with pytest.raises((TypeError, ValueError), match=repr(name)):
        await aiotensor.save(state, path)
    assert not list(path.parent.iterdir())


async def test_checksums_that_another_tool_copied(path):
    await aiotensor.save({"w": torch.ones(4)}, path)
    with safetensors.safe_open(path, "pt") as file:
        metadata = file.metadata()

    safetensors.torch.save_file({"w": torch.zeros(4)}, path, metadata)
    with pytest.raises(IntegrityError, match="another tool changed the weights"):
        await aiotensor.load(path)

    safetensors.torch.save_file({"w": torch.zeros(4).half()}, path, metadata)
    assert_same(await aiotensor.load(path), {"w": torch.zeros(4).half()})
    with pytest.raises(IntegrityError, match="another layout"):
        await aiotensor.load(path, verify="required")
    async with aiotensor.open(path) as checkpoint:
        assert checkpoint.metadata == {"format": "pt"}


async def test_no_bit_flip_or_truncation_gives_a_wrong_tensor(store, small_chunks):
    state = {"a": noise(3, torch.float32), "b": noise(70)}
    file = saved(state, format="safetensors")
    damaged = [flipped(file, at, bit) for at in range(len(file)) for bit in range(8)]
    refused = 0
    async with aiotensor.Client() as client:
        for content in damaged + [file[:n] for n in range(len(file))]:
            store.objects["test://x"] = content
            try:
                loaded = await aiotensor.load("test://x", client=client, verify="required")
            except (FormatError, IntegrityError):
                refused += 1
            else:  # the change was to metadata, which has no checksum
                assert_same(loaded, state)
    assert refused > len(damaged)


def record(shape=(4,), offsets=(0, 4), dtype="U8"):
    return {"dtype": dtype, "shape": shape, "data_offsets": offsets}


@pytest.mark.parametrize(
    ("header", "error", "cause"),
    [
        ({"a": record(), "b": record()}, FormatError, "overlaps"),
        ({"a": record((3,), (1, 4))}, FormatError, "gap"),
        ({"a": record((2,), (0, 2))}, FormatError, "after its last"),
        ({"a": record((2**40,), (0, 2**40))}, FormatError, "cut short"),
        ({"a": record((2**40,))}, FormatError, "shape needs"),
        ({"a": record((2**62, 2**62))}, LimitError, "size"),
        ({"a": record((-2, -2))}, FormatError, "shape"),
        ({"a": record((4.0,))}, FormatError, "needs a dtype"),
        ({"a": record((True, 4))}, FormatError, "needs a dtype"),
        ({"a": record(dtype="F6_E2M3")}, FormatError, "F6_E2M3"),
        ({"a": record((8, 1), dtype="F4")}, FormatError, "float4"),
        ({"a": record(), "__metadata__": {"k": 1}}, FormatError, "metadata"),
        (record(), FormatError, "header"),
        (b'{"a": {}, "a": {}}', FormatError, "twice"),
        (b'{"\xff": 1}', FormatError, "JSON"),
        pytest.param(b'{"a":' + b"[" * 100_000, LimitError, "nested", id="deep"),
        pytest.param(b'{"a":' + b"9" * 100_000 + b"}", FormatError, "JSON", id="long"),
    ],
)
async def test_invalid_headers_are_refused(header, error, cause):
    with pytest.raises(error, match=cause):
        await aiotensor.load(io.BytesIO(safetensors_file(header, bytes(4))))


async def test_a_huge_header_size_is_refused():
    with pytest.raises(LimitError, match="header size"):
        await aiotensor.load(io.BytesIO((2**40).to_bytes(8, "little") + b"{}"))


async def test_misaligned_data_is_cast():
    header = {"odd": record((1,), (0, 1)), "w": record((2,), (1, 17), "F64")}
    file = safetensors_file(header, b"\1" + torch.tensor([1.5, 2.5]).double().numpy().tobytes())
    loaded = await aiotensor.load(io.BytesIO(file), dtype=torch.half)
    assert_same(loaded["w"], torch.tensor([1.5, 2.5]).half())


@pytest.fixture
def sharded(tmp_path):
    """Write one shard for each tensor of `model()`, and return the path of their index."""
    weight_map = {}
    for number, (name, tensor) in enumerate(model().items(), 1):
        weight_map[name] = f"model-0000{number}-of-00005.safetensors"
        safetensors.torch.save_file({name: tensor}, tmp_path / weight_map[name])
    index = tmp_path / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": weight_map}, indent=1))
    return index


async def test_shards_by_index_folder_and_http(sharded, web):
    web.files = {f"/m/{file.name}": file.read_bytes() for file in sharded.parent.iterdir()}
    urls = (f"{web.url}/m/", f"{web.url}/m/{sharded.name}?signature=secret")
    for url in (sharded, sharded.parent, f"{sharded.parent}/", sharded.parent.as_uri(), *urls):
        assert_same(await aiotensor.load(url), model())
    assert sum("secret" in path for path, _, _ in web.log) == 1


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
async def test_an_index_saved_on_windows(sharded, encoding):
    sharded.write_text(sharded.read_text(), encoding=encoding, newline="\r\n")
    assert_same(await aiotensor.load(sharded), model())


async def test_shards_are_found_next_to_a_symlinked_index(sharded, tmp_path):
    (tmp_path / "blobs").mkdir()
    sharded.symlink_to(sharded.rename(tmp_path / "blobs" / "0123"))
    assert_same(await aiotensor.load(sharded), model())


async def test_a_missing_shard_is_named(sharded):
    (sharded.parent / "model-00003-of-00005.safetensors").unlink()
    with pytest.raises(NotFoundError, match="model-00003-of-00005"):
        await aiotensor.load(sharded)


@pytest.mark.parametrize(
    "file", ["../x", "/etc/passwd", "http://127.0.0.1:1/x", "a/../../x", "a\\b", "", "a\0", 3]
)
async def test_shard_names_stay_in_the_folder(sharded, file):
    sharded.write_text(json.dumps({"weight_map": {"w": file}}))
    with pytest.raises(FormatError, match="name"):
        await aiotensor.load(sharded)


@pytest.mark.parametrize(
    ("file", "cause"),
    [
        ("model-00001-of-00005.safetensors", "not in shard"),
        ("model.safetensors.index.json", "itself"),
    ],
)
async def test_an_index_that_does_not_match_its_shards(sharded, file, cause):
    sharded.write_text(json.dumps({"weight_map": {"w": file}}))
    with pytest.raises(FormatError, match=cause):
        await aiotensor.load(sharded)


async def test_choosing_within_a_folder(tmp_path):
    await aiotensor.save({"w": torch.zeros(1)}, tmp_path / "model-00001-of-00002.safetensors")
    with pytest.raises(NotFoundError, match="holds no"):
        await aiotensor.load(tmp_path)
    await aiotensor.save({"adapter": torch.ones(1)}, tmp_path / "adapter.safetensors")
    with pytest.warns(aiotensor.AiotensorWarning, match="have no index"):
        assert list(await aiotensor.load(tmp_path)) == ["adapter"]
    await aiotensor.save({"other": torch.ones(1)}, tmp_path / "other.safetensors")
    with pytest.raises(FormatError, match="several"):
        await aiotensor.load(tmp_path)
    await aiotensor.save({"usual": torch.ones(1)}, tmp_path / "model.safetensors")
    assert list(await aiotensor.load(tmp_path)) == ["usual"]
