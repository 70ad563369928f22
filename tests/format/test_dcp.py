"""Reading the folders of `torch.distributed.checkpoint`, written by torch on real ranks."""

import io
import os
import pickle
import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.filesystem import SerializationFormat
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.metadata import MetadataIndex
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh
from torch.utils.serialization import config as serialization_config

import aiotensor
from aiotensor import AiotensorWarning, FormatError, IntegrityError, LimitError, NotFoundError
from aiotensor.api.client import locate
from aiotensor.drivers import memory
from aiotensor.format import limits
from aiotensor.format.dcp import index
from aiotensor.format.pytorch.pickles import PickleMachine
from harness.fuzz_samples import without_crcs
from harness.ranks import run_ranks
from tests.support.compare import assert_same, raw

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")

WRITER_OPTIONS = {
    "default": {},
    "threads": {"thread_count": 3},
    "file per item": {"single_file_per_rank": False},
    "safetensors": {"serialization_format": SerializationFormat.SAFETENSORS},
}


def new_model(seed=0):
    torch.manual_seed(seed)
    return torch.nn.Sequential(torch.nn.Linear(301, 203), torch.nn.Linear(203, 3).bfloat16())


def full_state():
    return {
        "model": dict(new_model().state_dict()),
        "optimizer": {"groups": [{"lr": 0.5, "betas": (0.9, 0.99)}], "step": torch.tensor(7)},
        "empty": torch.ones(0, 2),
        "note": "text",
    }


def save_on_rank(rank, root):
    count = torch.distributed.get_world_size()
    line = init_device_mesh("cpu", (count,))
    grid = init_device_mesh("cpu", (2, 2) if count == 4 else (1, count))
    state = full_state()
    # The last layer has 3 rows, so that one of 4 ranks has an empty chunk.
    for name, tensor in state["model"].items():
        mesh, placements = (
            (grid, [Shard(0), Shard(1)]) if name == "0.weight" else (line, [Shard(0)])
        )
        state["model"][name] = distribute_tensor(tensor, mesh, placements)
    for name, options in WRITER_OPTIONS.items():
        writer = dcp.FileSystemWriter(root / name, sync_files=False, **options)
        dcp.save(state, storage_writer=writer)
    dcp.save(state, checkpoint_id=root / "per rank", use_collectives=False)
    dcp.save(state["model"], checkpoint_id=root / "model per rank", use_collectives=False)


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    """For 1, 2 and 4 ranks, a folder with one checkpoint for each way of writing."""
    roots = {count: tmp_path_factory.mktemp(f"ranks{count}") for count in (1, 2, 4)}
    for count, root in roots.items():
        assert run_ranks(count, save_on_rank, root, timeout=200) == [None] * count
    return roots


@pytest.fixture(params=[1, 2, 4])
def root(request, written):
    return written[request.param]


def save(state, folder):
    dcp.save(state, checkpoint_id=folder, no_dist=True)
    return folder


def in_order(tree):
    """Sort the dicts. The order in the index depends on which rank saved what."""
    if isinstance(tree, dict):
        return {key: in_order(tree[key]) for key in sorted(tree)}
    return [in_order(item) for item in tree] if isinstance(tree, list) else tree


def assert_same_tree(found, expected):
    assert_same(in_order(found), in_order(expected))


def edit_index(folder, change):
    metadata = pickle.loads((folder / ".metadata").read_bytes())
    change(metadata)
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))


@pytest.mark.parametrize("way", WRITER_OPTIONS)
async def test_a_whole_load(root, way):
    assert_same_tree(await aiotensor.load(root / way), full_state())
    report = await aiotensor.verify(root / way, root="model")
    assert len(report.unchecked if way == "safetensors" else report.checked) == 4


async def test_the_reading_options(root, tmp_path):
    folder, weights = root / "default", full_state()["model"]
    for where in [(slice(90, 120), slice(140, 170, 3)), (slice(202, None),), (..., slice(0, 1))]:
        found = await aiotensor.load(
            folder, root="model", select="0.weight", slices={"0.weight": where}, dtype="float16"
        )
        assert_same(found, {"0.weight": weights["0.weight"][where].half()})
    assert_same_tree(await aiotensor.load(folder, mmap=True, verify="required"), full_state())
    assert not (await aiotensor.verify(folder)).unchecked
    async with aiotensor.open(folder / ".metadata", root="model", format="dcp") as checkpoint:
        assert checkpoint.format == "dcp"
        assert_same_tree({name: tensor async for name, tensor in checkpoint.stream()}, weights)
    model = new_model(seed=1)
    await aiotensor.load_into(model, folder, root="model")
    assert_same_tree(dict(model.state_dict()), weights)
    await aiotensor.convert(folder, tmp_path / "all.aiot")
    assert_same_tree(await aiotensor.load(tmp_path / "all.aiot"), full_state())
    await aiotensor.convert(folder, tmp_path / "model.safetensors", root="model")
    assert_same_tree(await aiotensor.load(tmp_path / "model.safetensors"), weights)


async def test_every_store(written, folder):
    async def chunks(path):
        yield memoryview(path.read_bytes())

    for path in (written[2] / "default").iterdir():
        async with locate(f"{folder}/{path.name}", None, None) as location:
            await location.store.write(
                location.url, chunks(path), size=path.stat().st_size, overwrite=True, durable=False
            )
    assert_same_tree(await aiotensor.load(f"{folder}/"), full_state())


@pytest.mark.parametrize("way", ["default", "model per rank"])
async def test_http_which_cannot_list(root, way, web):
    web.files = {f"/run/{path.name}": path.read_bytes() for path in (root / way).iterdir()}
    expected = full_state() if way == "default" else full_state()["model"]
    assert_same_tree(await aiotensor.load(f"{web.url}/run/"), expected)


async def test_only_the_wanted_chunks_are_read(tmp_path):
    save({f"t{number}": torch.ones(100_000) for number in range(20)}, tmp_path)
    async with aiotensor.Client() as client:
        await aiotensor.load(tmp_path, select="t7", client=client)
        assert client.stats.bytes_read < 420_000
        before = client.stats.requests
        await aiotensor.verify(tmp_path, client=client)
        # One read between each two archives, and a few for opening and for the data.
        assert client.stats.requests - before < 21 + 12


async def test_an_index_for_each_rank(written, tmp_path):
    with pytest.warns(AiotensorWarning, match="other ranks' copies of.*optimizer.step"):
        assert_same_tree(await aiotensor.load(written[4] / "per rank"), full_state())
    shutil.copytree(written[4] / "per rank", tmp_path / "copy")
    (tmp_path / "copy/__3.metadata").unlink()
    with pytest.raises(FormatError, match=r"did not finish: __3\.metadata"):
        await aiotensor.load(tmp_path / "copy")


async def test_layouts_and_values_come_back_as_torch_gives_them(tmp_path):
    block = torch.arange(120.0).reshape(2, 3, 4, 5)
    numbers = torch.complex(block[0, 0], -block[1, 1]).to(torch.complex128)
    state = {
        "transposed": block[0, 0].clone().T,
        "channels last": block.contiguous(memory_format=torch.channels_last).bfloat16(),
        "conjugate": numbers.T.conj(),
        "negated": torch._neg_view(block),
        "types": [block.to(dtype) for dtype in (torch.bool, torch.uint16, torch.float8_e5m2)],
        "pair": (block, block[1], torch.ones(50_000), "tensors inside a value"),
        "a.b": {"c": [1, 2]},
    }
    save(state, tmp_path / "run")
    dcp_to_torch_save(tmp_path / "run", tmp_path / "joined.pt")
    expected = torch.load(tmp_path / "joined.pt")
    assert_same(await aiotensor.load(tmp_path / "run", verify="required"), expected)
    found = await aiotensor.load(tmp_path / "run", slices={"transposed": slice(1, 3)})
    assert_same(found["transposed"], state["transposed"][1:3])


async def test_what_torch_does_not_record(tmp_path):
    save({"groups": [{}, {0: torch.ones(1)}], "nothing": {}}, tmp_path)
    assert_same(await aiotensor.load(tmp_path), {"groups": [None, {"0": torch.ones(1)}]})
    edit_index(tmp_path, lambda metadata: setattr(metadata, "planner_data", None))
    assert list(await aiotensor.load(tmp_path)) == ["groups.1.0"]


async def test_a_wide_storage_alignment(tmp_path):
    state = {"w": torch.arange(200_000.0), "step": 3}
    with serialization_config.patch({"save.storage_alignment": 65536}):
        save(state, tmp_path)
    assert_same_tree(await aiotensor.load(tmp_path, verify="required"), state)


async def test_damage_is_found_by_the_crcs(written, tmp_path):
    folder = shutil.copytree(written[2] / "default", tmp_path / "copy")
    weight, file = full_state()["model"]["0.weight"], folder / "__1_0.distcp"
    file.write_bytes(file.read_bytes().replace(raw(weight[-1, -4:]), bytes(16)))
    for call in (aiotensor.load, aiotensor.verify):
        with pytest.raises(IntegrityError, match=r"__1_0.*'model\.0\.weight' is damaged"):
            await call(folder)
    name = "model.0.weight"
    found = await aiotensor.load(folder, select=name, slices={name: (..., slice(0, 9))})
    assert_same(found[name], weight[:, :9])


async def test_a_save_without_crcs(tmp_path):
    with without_crcs():
        save({"w": torch.ones(3)}, tmp_path)
    assert (await aiotensor.verify(tmp_path)).unchecked == ["w"]
    with pytest.raises(IntegrityError, match="without CRCs"):
        await aiotensor.load(tmp_path, verify="required")


async def test_a_data_file_alone_is_refused(written):
    for name in ("__0_0.distcp", "__1_0.distcp"):
        with pytest.raises(FormatError, match="folder"):
            await aiotensor.load(written[2] / "default" / name)


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


async def test_nothing_is_unpickled(tmp_path):
    folder = save({"w": torch.ones(1), "trap": Trap(tmp_path / "sprung")}, tmp_path / "run")
    edit_index(folder, lambda index: setattr(index, "storage_meta", Trap(tmp_path / "sprung")))
    assert isinstance((await aiotensor.load(folder))["trap"], aiotensor.Placeholder)
    assert not (tmp_path / "sprung").exists()


def place_of(metadata, name):
    return metadata.storage_data[MetadataIndex(name, (0,))]


@pytest.mark.parametrize(
    ("change", "error", "cause"),
    [
        (lambda m: setattr(place_of(m, "a"), "relative_path", "../x"), FormatError, "within"),
        (lambda m: setattr(place_of(m, "a"), "relative_path", "x"), NotFoundError, "x"),
        (lambda m: setattr(place_of(m, "a"), "transform_descriptors", ["z"]), FormatError, "ext"),
        (lambda m: setattr(place_of(m, "b"), "offset", 1), FormatError, "overlap"),
        (lambda m: setattr(m.state_dict_metadata["a"], "size", (5,)), FormatError, "gap"),
        (
            lambda m: setattr(m.state_dict_metadata["a"].properties, "dtype", torch.int32),
            FormatError,
            "'a'.*float32 .4., but the index says int32",
        ),
        (lambda m: m.planner_data.update(a=("b",)), FormatError, "not its name"),
        (lambda m: m.planner_data.update(a=("a",) * 101), LimitError, "nesting"),
        (lambda m: m.storage_data.clear(), FormatError, "damaged"),
    ],
)
async def test_a_wrong_index_is_refused(tmp_path, change, error, cause):
    edit_index(save({"a": torch.ones(4), "b": torch.ones(4)}, tmp_path), change)
    with pytest.raises(error, match=cause):
        await aiotensor.load(tmp_path)


async def test_the_limit_on_the_index(tmp_path, monkeypatch):
    monkeypatch.setattr(index, "MAX_STEPS", 100)
    with pytest.raises(LimitError, match="steps"):
        await aiotensor.load(save({"a": torch.ones(4)}, tmp_path))


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        ("x" * 40_000, "size of data.pkl"),
        ((None,) * 4000, "steps"),
        ((((1,) * 40,) * 40,) * 40, "values"),
    ],
    ids=["bytes", "steps", "shared values"],
)
async def test_the_values_share_the_limits_of_one_pickle(tmp_path, monkeypatch, value, cause):
    monkeypatch.setattr(limits, "PICKLE_NBYTES", 100_000)
    monkeypatch.setattr(PickleMachine.__init__, "__defaults__", (10_000,))
    assert await aiotensor.load(save({"a": value}, tmp_path / "one")) == {"a": value}
    with pytest.raises(LimitError, match=cause):
        await aiotensor.load(save(dict.fromkeys("abc", value), tmp_path / "three"))


async def test_data_that_the_index_does_not_list_is_a_warning(tmp_path):
    save({"a": torch.ones(4), "b": torch.ones(4)}, tmp_path)
    edit_index(tmp_path, lambda metadata: metadata.state_dict_metadata.pop("b"))
    with pytest.warns(AiotensorWarning, match="bytes of the data files"):
        assert list(await aiotensor.load(tmp_path)) == ["a"]


async def test_an_index_without_its_folder(tmp_path):
    data = (save({"a": torch.ones(4)}, tmp_path) / ".metadata").read_bytes()
    with pytest.raises(aiotensor.AiotensorError):
        await aiotensor.load(io.BytesIO(data))


@pytest.mark.parametrize("name", [".metadata", "__0_0.distcp"])
async def test_truncation_at_every_byte(tmp_path, monkeypatch, name):
    save({"w": torch.ones(2), "step": 1}, tmp_path)
    stored = {
        f"memory://run/{p.name}": memory.MemorySource(p.read_bytes()) for p in tmp_path.iterdir()
    }
    monkeypatch.setattr(memory, "objects", stored)
    data = (tmp_path / name).read_bytes()
    async with aiotensor.Client() as client:
        for size in range(len(data)):
            stored[f"memory://run/{name}"] = memory.MemorySource(data[:size])
            with pytest.raises(FormatError):
                await aiotensor.load("memory://run/", client=client)


def large_rows():
    return torch.arange(4 * 1001 * 300.0).reshape(4 * 1001, 300)


def save_rows_on_rank(rank, folder):
    mesh = init_device_mesh("cpu", (2,))
    state = {str(axis): distribute_tensor(large_rows(), mesh, [Shard(axis)]) for axis in (0, 1)}
    dcp.save(state, checkpoint_id=folder)


async def test_chunks_of_rows_are_read_straight_into_their_tensor(tmp_path):
    assert run_ranks(2, save_rows_on_rank, tmp_path, timeout=200) == [None] * 2
    for verify in (True, False):
        for rows in (slice(None), slice(7, 3999), slice(7, 3999, 2)):
            found = await aiotensor.load(tmp_path, slices=dict.fromkeys("01", rows), verify=verify)
            assert_same_tree(found, dict.fromkeys("01", large_rows()[rows]))
    async with aiotensor.Client() as client:
        await aiotensor.load(tmp_path, select="0", client=client)
    assert client.stats.seconds["materialize"] == 0
