"""`exists`, `delete`, `list_checkpoints` and `diff`, and their commands."""

import json
import os
from collections import Counter

import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp

import aiotensor
from aiotensor import sync
from aiotensor.cli import main
from aiotensor.drivers.store import Store
from tests.support.samples import MIB, blocks, flipped
from tests.support.stores import names_in

KEY = bytes(range(32))
STATE = {"a": torch.arange(6.0), "b": torch.ones(2, 3)}
SAVES = {
    "latest": {},
    "model.onnx": {},
    "model.safetensors": {"max_shard_bytes": 30},
    "one.safetensors": {"files": {"config.json": b"{}", "LICENSE": b"text"}},
    "step-9.aiot": {"max_shard_bytes": 30, "key": KEY},
    "step-10.aiot": {"key": KEY},
    "step-100.aiot": {"max_shard_bytes": 1000},
}


def test_listing_and_deleting_on_every_store(folder):
    with sync.Client() as client:
        assert sync.list_checkpoints(f"{folder}/none", client=client) == []
        sync.save(STATE, f"{folder}/sub.aiot/inner.aiot", client=client)
        urls = [
            sync.save(STATE, f"{folder}/{name}", client=client, **options).url
            for name, options in SAVES.items()
        ]
        assert sync.list_checkpoints(folder, client=client) == urls
        assert sync.exists(f"{folder}/sub.aiot/inner.aiot", client=client)
        for number, (name, options) in enumerate(SAVES.items(), 1):
            url = f"{folder}/{name}"
            assert sync.exists(url, client=client)
            sync.delete(url, key=options.get("key"), client=client)
            assert not sync.exists(url, client=client)
            assert sync.list_checkpoints(f"{folder}/", client=client) == urls[number:]
            with pytest.raises(aiotensor.NotFoundError):
                sync.delete(url, client=client)
            sync.delete(url, missing_ok=True, client=client)
    assert names_in(folder) - {"sub.aiot"} == {"config.json", "LICENSE"}


def test_a_folder_exists_if_it_has_a_checkpoint_and_is_never_deleted(tmp_path):
    assert not sync.exists(tmp_path)
    for name in ("a.aiot", "b.aiot"):
        sync.save(STATE, tmp_path / name)
        assert sync.exists(tmp_path)
    for url in (tmp_path, f"{tmp_path}/"):
        with pytest.raises(ValueError, match="list_checkpoints"):
            sync.delete(url)
    assert len(os.listdir(tmp_path)) == 2


def test_only_the_shards_need_a_key(path):
    sync.save(STATE, path, key=KEY)
    with pytest.raises(aiotensor.WrongKeyError):
        sync.delete(path, key=KEY[::-1])
    sync.delete(path)
    sync.save(STATE, path, key=KEY, max_shard_bytes=30)
    with pytest.raises(aiotensor.WrongKeyError, match="shards"):
        sync.delete(path)
    assert len(os.listdir(path.parent)) == 3


def test_a_damaged_checkpoint_is_deleted_but_another_file_is_not(path, tmp_path):
    sync.save(STATE, path, max_shard_bytes=1000)
    path.write_bytes(flipped(path.read_bytes(), -70))
    with pytest.warns(aiotensor.AiotensorWarning, match="may be its shards"):
        sync.delete(path)
    (notes := tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(aiotensor.FormatError, match="not deleted"):
        sync.delete(notes)
    index = tmp_path / "x.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": {"a": "notes.txt"}}))
    sync.delete(index)
    assert notes.exists() and not path.exists() and not index.exists()


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_deleting_a_link_leaves_the_checkpoint_that_it_points_to(tmp_path):
    sync.save({"a": torch.ones(4), "b": torch.ones(4)}, tmp_path / "a.aiot", max_shard_bytes=16)
    before = names_in(tmp_path)
    for target in ("a.aiot", "gone.aiot"):
        (tmp_path / "best.aiot").symlink_to(target)
        sync.delete(tmp_path / "best.aiot")
        assert not (tmp_path / "best.aiot").is_symlink() and names_in(tmp_path) == before


def test_a_distributed_checkpoint_is_deleted_with_its_data(tmp_path):
    dcp.save(STATE, checkpoint_id=tmp_path)
    [url] = sync.list_checkpoints(tmp_path)
    sync.delete(url)
    assert not os.listdir(tmp_path)


def test_an_interrupted_deletion_is_finished_by_the_next(folder, monkeypatch):
    url, delete = f"{folder}/model.aiot", Store.delete
    sync.save(STATE, url, max_shard_bytes=30, key=KEY)

    async def fail_for_shards(store, url):
        if "-of-0" in url:
            raise aiotensor.TransportError("down")
        await delete(store, url)

    with monkeypatch.context() as patch, pytest.raises(aiotensor.TransportError):
        patch.setattr(Store, "delete", fail_for_shards)
        sync.delete(url, key=KEY)
    assert not sync.exists(url) and sync.list_checkpoints(folder) == []
    sync.delete(url, missing_ok=True)
    assert not names_in(folder)


def test_a_store_without_the_optional_members_says_so(store, web):
    sync.save(STATE, "test://m/a.aiot")
    assert sync.exists("test://m/a.aiot") and not sync.exists(f"{web.url}/a.aiot")
    with pytest.raises(ValueError, match="no delete"):
        sync.delete("test://m/a.aiot")
    for url in ("test://m", web.url):
        with pytest.raises(ValueError, match="cannot list"):
            sync.list_checkpoints(url)


def test_a_third_party_store_with_them_works(store):
    async def delete(url):
        if store.objects.pop(url, None) is None:
            raise aiotensor.NotFoundError

    async def list_folder(url):
        return {name.removeprefix(url): name for name in store.objects}

    store.delete, store.list_folder = delete, list_folder
    sync.save(STATE, "test://m/a.aiot", max_shard_bytes=30)
    assert sync.list_checkpoints("test://m") == ["test://m/a.aiot"]
    sync.delete("test://m/a.aiot")
    assert not store.objects


OLD = blocks(3, 2 * MIB + 4) | {"nan": torch.tensor([float("nan")]), "zero": torch.zeros(1)}
OLD |= {"cast": torch.zeros(2), "shape": torch.zeros(2, 3), "empty": torch.empty(0)}
NEW = {name: tensor.clone() for name, tensor in OLD.items() if name != "block.2"}
NEW |= {"zero": -torch.zeros(1), "cast": torch.zeros(2).int(), "shape": torch.zeros(3, 2)}
NEW |= {"new": torch.ones(1)}
NEW["block.1"][-1] += 1
EXPECTED = (["block.0", "empty", "nan"], ["block.1", "cast", "shape", "zero"], ["new"], ["block.2"])


def sorted_report(*args, **options):
    report = sync.diff(*args, **options)
    return tuple(map(sorted, (report.equal, report.changed, report.added, report.removed)))


@pytest.mark.parametrize(
    ("name", "options", "fetches"),
    [
        ("new.aiot", {}, False),
        ("new.aiot", {"key": KEY, "max_shard_bytes": MIB}, False),
        ("new.safetensors", {}, False),
        ("new.safetensors", {"max_shard_bytes": MIB}, False),
        ("new.aiot", {"checksum": "blake3"}, True),
        ("new.bpk", {}, True),
    ],
)
def test_diff_fetches_data_only_without_comparable_checksums(store, name, options, fetches):
    sync.save(OLD, "test://m/old.aiot")
    sync.save(NEW, f"test://m/{name}", **options)
    assert (
        sorted_report("test://m/old.aiot", f"test://m/{name}", key=options.get("key")) == EXPECTED
    )
    assert (store.read_nbytes > MIB) == fetches


def test_diff_reads_the_files_of_other_libraries(tmp_path):
    torch.save(OLD | {"shape": OLD["shape"].T.contiguous().T}, tmp_path / "old.pt")
    safetensors.torch.save_file(NEW, tmp_path / "new.safetensors")
    assert sorted_report(tmp_path / "old.pt", tmp_path / "new.safetensors") == EXPECTED


def test_diff_compares_values_files_and_meta_tensors(tmp_path):
    same = {"nan": float("nan"), "set": {1, 9}, "counter": Counter({1: 2}), "model": STATE}
    old = same | {"step": 1, "flag": 1, "zero": 0.0, "meta": torch.empty(2, device="meta")}
    new = same | {"step": 2, "flag": True, "zero": -0.0, "meta": torch.ones(2), "set": {9, 1}}
    a, b = tmp_path / "a.aiot", tmp_path / "b.aiot"
    sync.save(old, a, files={"config.json": b"1", "vocab.txt": b"x"})
    sync.save(new, b, files={"config.json": b"2", "vocab.txt": b"x"}, checksum="blake3")
    equal, *rest = sorted_report(a, b)
    assert equal == ["counter.1", "file:vocab.txt", "model.a", "model.b", "nan", "set"]
    assert rest == [["file:config.json", "flag", "meta", "step", "zero"], [], []]
    assert sorted_report(a, b, root="model") == (["a", "b"], [], [], [])
    with pytest.raises(aiotensor.WrongKeyError, match="neither"):
        sync.diff(a, b, key=KEY)


def test_the_commands(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    sync.save(STATE, "run/a.aiot", max_shard_bytes=30)
    sync.save({"a": STATE["a"] + 1, "c\x1b": 1}, "run/b.aiot")

    def run(line, code=0):
        assert main(line.split()) == code
        return capsys.readouterr().out

    assert run("ls run") == "run/a.aiot\nrun/b.aiot\n"
    assert run("diff run/a.aiot run/b.aiot").splitlines() == [
        *("changed a", "added   c\\x1b", "removed b", "0 equal, 1 changed, 1 added, 1 removed")
    ]
    assert json.loads(run("diff run/a.aiot run/a.aiot --json"))["equal"] == ["a", "b"]
    run("rm run/a.aiot run/b.aiot")
    run("rm run/a.aiot", code=3)
    run("rm run/a.aiot --missing-ok")
    assert not os.listdir("run")
