"""Companion files: inside an .aiot file, beside other formats, and through every call."""

import asyncio
import io
import os
import subprocess
import sys

import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st

import aiotensor
from aiotensor import sync
from aiotensor.cli import main
from aiotensor.format import limits
from aiotensor.pipeline import companions
from tests import golden
from tests.support import forge
from tests.support.compare import assert_same
from tests.support.hub import Hub
from tests.support.samples import MIB, flipped, noise

KEY = bytes(range(32))
STATE = {"a": torch.arange(6.0), "b": torch.ones(2, 3)}
WEIGHTS = safetensors.torch.save(STATE)
FILES = {
    "config.json": b'{"secret_layers": 2}',
    "empty": b"",
    "notes/é 100%?.bin": b"\x00\xff",
    "tokenizer.json": noise(2 * MIB + 5).numpy().tobytes(),
}
SMALL = {"config.json": b"{}", "vocab.txt": b"a\nb"}


def files_of(url, **options):
    with sync.open(url, **options) as checkpoint:
        contents = {name: checkpoint.read_file(name) for name in checkpoint.files}
        assert checkpoint.files == {name: len(data) for name, data in contents.items()}
    return contents


def write_tree(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def read_tree(folder):
    paths = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


@pytest.mark.parametrize("shard_nbytes", [None, 30])
@pytest.mark.parametrize(("suffix", "key"), [("aiot", None), ("aiot", KEY), ("safetensors", None)])
def test_files_come_back_from_every_store(folder, suffix, key, shard_nbytes):
    url = f"{folder}/new/weights.{suffix}"
    sync.save(STATE, url, files=FILES, key=key, max_shard_bytes=shard_nbytes, metadata={"m": "1"})
    assert files_of(url, key=key) == FILES
    assert_same(sync.load(url, key=key), STATE)
    with sync.open(url, key=key) as checkpoint:
        assert list(checkpoint.tensors) == ["a", "b"] and checkpoint.metadata == {"m": "1"}
        with pytest.raises(aiotensor.NotFoundError, match=r"config\.jsn"):
            checkpoint.read_file("config.jsn")
    with pytest.raises(ValueError, match="closed"):
        checkpoint.read_file("config.json")


@given(st.dictionaries(st.text("abc", min_size=1, max_size=2), st.binary(max_size=200), max_size=4))
def test_any_files_come_back(files):
    data = forge.saved(STATE, files=files)
    assert files_of(io.BytesIO(data)) == files
    assert data == forge.saved(STATE, files=dict(reversed(files.items())))
    assert forge.index_of(data)["requires"] == (["files"] if files else [])
    assert ("files" in forge.index_of(data)) == bool(files)


def test_the_golden_file():
    path = golden.FOLDER / "v1_files.aiot"
    assert files_of(path) == golden.FILES
    assert_same(sync.load(path), golden.weights())
    assert forge.saved(golden.weights(), files=golden.FILES) == path.read_bytes()


async def test_create_and_start_save(path):
    async with aiotensor.create(path, files=FILES, key=KEY) as writer:
        await writer.write("a", STATE["a"])
    assert files_of(path, key=KEY) == FILES and writer.receipt.nbytes == path.stat().st_size
    content = bytearray(b"before")
    pending = await aiotensor.start_save(STATE, path, files={"f": content})
    content[:] = b"after!"
    await pending.wait()
    assert files_of(path) == {"f": b"before"}


def test_files_are_fetched_only_on_request(store):
    sync.save(STATE, "test://m/model.aiot", files=FILES)
    sync.load("test://m/model.aiot")
    assert store.read_nbytes < MIB


def test_a_small_budget_is_enough(path):
    with sync.Client(max_inflight_bytes=4096) as client:
        sync.save(STATE, path, files=FILES, key=KEY, client=client)
        assert files_of(path, key=KEY, client=client) == FILES


def test_encryption_hides_names_and_contents_and_survives_rekey(path):
    sync.save(STATE, path, files=FILES, key=KEY)
    assert b"secret_layers" not in path.read_bytes() and b"config.json" not in path.read_bytes()
    sync.rekey(path, key=KEY, new_key=KEY[::-1])
    assert files_of(path, key=KEY[::-1]) == FILES


def test_the_digest_covers_the_files(path):
    first = sync.save(STATE, path, files={"f": b"1"}, checksum="blake3")
    sync.save(STATE, path, files={"f": b"2"}, checksum="blake3")
    with pytest.raises(aiotensor.IntegrityError):
        files_of(path, expect=first.digest)


@pytest.mark.parametrize("key", [None, KEY])
def test_damage_is_found_and_names_the_file(path, tmp_path, key):
    sync.save(STATE, path, files=FILES, key=key)
    assert sync.verify(path, key=key) == aiotensor.VerifyReport(["a", "b"], [], sorted(FILES))
    path.write_bytes(flipped(path.read_bytes(), MIB))
    for call in [files_of, sync.verify, lambda *a, **k: sync.unpack(*a, tmp_path / "out", **k)]:
        with pytest.raises(aiotensor.IntegrityError, match=r"file 'tokenizer\.json'"):
            call(path, key=key)
    assert not (tmp_path / "out").exists()
    assert sync.verify(path, key=key, select="a").files == []


def test_every_byte_of_a_file_with_companions_is_checked():
    data = forge.saved({"a": torch.ones(1)}, files={"f": b"abc", "g": b"de"})
    with sync.Client() as client:
        for position in range(forge.index_of(data)["files"][-1][2] + 2):
            with pytest.raises((aiotensor.IntegrityError, aiotensor.FormatError)):
                sync.verify(io.BytesIO(flipped(data, position)), client=client)


BAD_NAMES = ["", "/etc/x", "../x", "a/../../x", "a//b", "a/", "./a", "a\\b", "a\nb", "a\0", "a::b"]


@pytest.mark.parametrize("name", BAD_NAMES)
def test_a_name_that_leaves_the_folder_is_refused(path, tmp_path, name):
    with pytest.raises(ValueError, match="file name"):
        sync.save(STATE, path, files={name: b"x"})
    data = forge.saved(STATE, files={"f": b"x"})
    forged = forge.with_index(data, files=[[name, *forge.index_of(data)["files"][0][1:]]])
    with pytest.raises(aiotensor.FormatError, match="file name"):
        sync.unpack(io.BytesIO(forged), tmp_path / "out")
    assert not os.listdir(tmp_path)
    (tmp_path / "model.safetensors").write_bytes(WEIGHTS)
    with sync.open(tmp_path) as checkpoint, pytest.raises(aiotensor.FormatError):
        checkpoint.read_file(name)


@pytest.mark.parametrize(
    "members",
    [
        {"requires": []},
        {"files": [["f", 1, 64], ["f", 0, None]]},
        {"files": [["f", 1, 64], ["g", 5, None]]},
        {"files": [["f", 1, 64], ["g", -1, 64]]},
        {"files": [["f", 2, 64]]},
        {"files": [["f", 1 << 40, 64]]},
        {"files": []},
    ],
)
def test_a_malformed_list_of_files_is_refused(members):
    with pytest.raises(aiotensor.FormatError):
        files_of(io.BytesIO(forge.with_index(forge.saved({}, files={"f": b"x"}), **members)))


@pytest.mark.parametrize(
    ("files", "error", "message"),
    [
        (["config.json"], TypeError, "map names"),
        ({"f": "text"}, TypeError, "must be bytes"),
        ({1: b""}, TypeError, "must be a string"),
        ({"a": b"", "a/b": b""}, ValueError, "a file and of a folder"),
        ({"x" * 256: b""}, aiotensor.LimitError, "length"),
        (dict.fromkeys(map(str, range(limits.FILES + 1)), b""), aiotensor.LimitError, "number"),
        ({"model.safetensors": b""}, ValueError, "would replace the checkpoint"),
        ({"model.safetensors.index.json": b""}, ValueError, "would replace the checkpoint"),
    ],
)
def test_bad_files_are_refused_before_anything_is_written(tmp_path, files, error, message):
    with pytest.raises(error, match=message):
        sync.save(STATE, tmp_path / "model.safetensors", files=files)
    assert not os.listdir(tmp_path)


def test_a_file_object_has_no_files_beside_it():
    assert files_of(io.BytesIO(WEIGHTS)) == {}
    with pytest.raises(ValueError, match="no folder"):
        forge.saved(STATE, format="safetensors", files=SMALL)


def test_a_failed_save_leaves_the_files_beside_alone(store):
    sync.save(STATE, "test://m/model.safetensors", files=SMALL)
    before = dict(store.objects)

    async def fail(number):
        raise aiotensor.TransportError("down")

    store.before_chunk = fail
    with pytest.raises(aiotensor.TransportError):
        sync.save(STATE, "test://m/model.safetensors", files={"config.json": b"new"})
    assert store.objects == before


def test_an_error_after_the_commit_says_what_is_missing(tmp_path):
    (tmp_path / "config.json").mkdir()
    with pytest.raises(aiotensor.AccessError, match=r"weights were saved, but 'config\.json' may"):
        sync.save(STATE, tmp_path / "model.safetensors", files={"config.json": b"{}"})


def test_without_overwrite_no_file_is_replaced(tmp_path):
    write_tree(tmp_path, {"vocab.txt": b"old"})
    with pytest.raises(aiotensor.AlreadyExistsError, match="vocab"):
        sync.save(STATE, tmp_path / "model.safetensors", files=SMALL, overwrite=False)
    with pytest.raises(aiotensor.AlreadyExistsError, match="vocab"):
        sync.unpack(io.BytesIO(forge.saved({}, files=SMALL)), tmp_path, overwrite=False)
    assert read_tree(tmp_path) == {"vocab.txt": b"old"}


KEPT = SMALL | {
    "README.md": b"#",
    "modeling.py": b"raise SystemExit",
    "1_Pooling/config.json": b"{}",
    "2_Dense/model.safetensors": WEIGHTS,
    "additional_chat_templates/tools.jinja": b"{{ x }}",
}
LEFT_OUT = [
    ".gitattributes", ".git/config", "pytorch_model.bin", "pytorch_model.bin.index.json",
    "tf_model.h5", "flax_model.msgpack", "rust_model.ot", "64-fp16.tflite", "model.onnx_data",
    "onnx/config.json", "checkpoint-5/config.json", "training_args.bin", "optimizer.pt", "q4.gguf",
]  # fmt: skip
REPOSITORY = KEPT | dict.fromkeys(LEFT_OUT, b"other") | {"model.safetensors": WEIGHTS}


@pytest.mark.parametrize("folder", ["file", "memory", "s3"], indirect=True)
def test_a_repository_becomes_one_object_without_its_other_weights(folder, path):
    sync.save({}, f"{folder}/repo/unused.bpk", files=REPOSITORY)
    sync.convert(f"{folder}/repo/model.safetensors", path, files=True, new_key=KEY)
    assert files_of(path, key=KEY) == KEPT


def test_the_hub_serves_files_from_the_commit_of_the_weights():
    with Hub() as hub:
        hub.commit(REPOSITORY)
        options = {"endpoint": hub.url, "token": False}
        with sync.open("hf://org/repo", storage_options=options) as checkpoint:
            hub.commit(REPOSITORY | {"config.json": b"newer"})
            assert {name: checkpoint.read_file(name) for name in checkpoint.files} == KEPT


def test_a_web_server_is_asked_for_the_usual_names(web):
    web.files |= {f"/m/{name}": data for name, data in REPOSITORY.items()}
    assert files_of(f"{web.url}/m/") == SMALL
    with sync.open(f"{web.url}/m/model.safetensors", files=False) as checkpoint:
        assert checkpoint.read_file("README.md") == b"#"
        with pytest.raises(ValueError, match="files=False"):
            _ = checkpoint.files


def test_weights_at_a_servers_root_have_neighbours_on_that_server(web):
    web.files |= {"/": WEIGHTS, "/config.json": b"{}"}
    assert files_of(web.url) == {"config.json": b"{}"}


def test_a_failed_search_does_not_keep_the_weights_from_opening(web, path):
    web.files["/model.safetensors"] = WEIGHTS
    web.handler = lambda request: request.serve() if request.file else request.reply(400)
    with sync.open(f"{web.url}/model.safetensors") as checkpoint:
        assert_same(checkpoint.get("a"), STATE["a"])
        with pytest.raises(aiotensor.TransportError, match="400"):
            _ = checkpoint.files
    with pytest.raises(aiotensor.TransportError):
        sync.convert(f"{web.url}/model.safetensors", path, files=True)


def test_a_crowded_folder_gives_only_the_usual_names(tmp_path, path):
    others = dict.fromkeys(map(str, range(companions.MAX_CANDIDATES + 1)), b"")
    write_tree(tmp_path / "m", SMALL | others | {"model.safetensors": WEIGHTS})
    with pytest.warns(aiotensor.AiotensorWarning, match="too many files"):
        sync.convert(tmp_path / "m", path, files=True)
    assert files_of(path) == SMALL


def test_pipes_and_broken_links_are_not_files(tmp_path):
    write_tree(tmp_path, SMALL | {"model.safetensors": WEIGHTS})
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "broken").symlink_to("nothing")
    (tmp_path / "loop").symlink_to("loop")
    (tmp_path / "1_Pooling").write_bytes(b"a file")
    assert files_of(tmp_path) == SMALL | {"1_Pooling": b"a file"}


def test_a_file_that_changes_after_opening_is_an_error(tmp_path):
    sync.save(STATE, tmp_path / "model.safetensors", files=SMALL)
    with sync.open(tmp_path) as checkpoint:
        sync.save(STATE, tmp_path / "model.safetensors", files={"config.json": b"[]"})
        with pytest.raises(aiotensor.SourceChangedError):
            checkpoint.read_file("config.json")


async def test_closing_stops_the_read_of_a_file(store):
    await aiotensor.save(STATE, "test://m/model.safetensors", files=SMALL)
    started = asyncio.Event()

    async def stall(*_):
        started.set()
        await asyncio.Event().wait()

    async with aiotensor.open("test://m/model.safetensors") as checkpoint:
        store.before_read = stall
        reading = asyncio.create_task(checkpoint.read_file("config.json"))
        await started.wait()
    assert not store.opened
    with pytest.raises(ValueError, match="closed"):
        await reading


def test_a_link_cannot_smuggle_a_file_into_a_copy(tmp_path, path):
    write_tree(tmp_path, {"private": b"secret", "m/model.safetensors": WEIGHTS})
    (tmp_path / "m/vocab.txt").symlink_to(tmp_path / "private")
    with pytest.raises(aiotensor.FormatError, match="leads out of the folder"):
        sync.convert(tmp_path / "m", path, files=True)


def test_links_into_the_hubs_cache_are_followed(tmp_path):
    repository = tmp_path / "models--org--repo"
    write_tree(repository, {"blobs/1": WEIGHTS, "blobs/2": b"{}"})
    (snapshot := repository / "snapshots/abc").mkdir(parents=True)
    (snapshot / "model.safetensors").symlink_to("../../blobs/1")
    (snapshot / "config.json").symlink_to("../../blobs/2")
    assert files_of(snapshot) == {"config.json": b"{}"}


def test_convert_keeps_drops_or_replaces_the_files(path, tmp_path):
    sync.save(STATE, path, files=SMALL)
    sync.convert(path, path, new_key=KEY, dtype="bfloat16", max_shard_bytes=10)
    assert files_of(path, key=KEY) == SMALL
    options = {"key": KEY, "new_key": None}
    foreign, native = tmp_path / "out/model.safetensors", tmp_path / "copy.aiot"
    with pytest.warns(aiotensor.AiotensorWarning, match=r"lacks the companion files 'config\.json"):
        sync.convert(path, foreign, **options)
    sync.convert(path, foreign, files=False, **options)
    assert files_of(foreign) == {}
    with pytest.warns(aiotensor.AiotensorWarning, match="found no companion files"):
        sync.convert(foreign, native, files=True)
    receipt = sync.convert(path, foreign, files=True, **options)
    assert files_of(foreign) == SMALL
    assert receipt.nbytes == sum(map(len, read_tree(foreign.parent).values()))
    sync.convert(foreign, native)
    assert files_of(native) == {}
    sync.convert(path, native, files={"f": b"1"}, **options)
    assert files_of(native) == {"f": b"1"}


@pytest.mark.parametrize("name", ["model.aiot", "model.safetensors"])
def test_unpack_writes_the_files_alone(tmp_path, name):
    sync.save(STATE, tmp_path / "in" / name, files=FILES, max_shard_bytes=30)
    assert sync.unpack(tmp_path / "in" / name, tmp_path / "out/deep") == sorted(FILES)
    assert read_tree(tmp_path / "out/deep") == FILES


def test_unpack_stays_in_its_folder_and_spares_the_checkpoint(path, tmp_path):
    write_tree(tmp_path, {"elsewhere/f": b"mine"})
    (tmp_path / "out").mkdir()
    (tmp_path / "out/link").symlink_to(tmp_path / "elsewhere")
    sync.save(STATE, path, files={"a": b"", "link/f": b"theirs", path.name: b""})
    before = read_tree(tmp_path)
    with pytest.raises(aiotensor.FormatError, match="leaves the folder"):
        sync.unpack(path, tmp_path / "out")
    with pytest.raises(aiotensor.FormatError, match="would replace the checkpoint"):
        sync.unpack(path, tmp_path)
    with pytest.raises(ValueError, match="local folder"):
        sync.unpack(path, "s3://bucket/folder")
    assert read_tree(tmp_path) == before


def test_unpack_does_not_import_torch(path, tmp_path):
    sync.save(STATE, path, files=SMALL)
    script = "import sys, aiotensor; aiotensor.sync.unpack(*sys.argv[1:]); print(*sys.modules)"
    command = [sys.executable, "-c", script, path, tmp_path / "out"]
    assert "torch" not in subprocess.check_output(command, text=True).split()


def test_the_command_line(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_tree(tmp_path / "m", SMALL | {"model.safetensors": WEIGHTS})

    def run(line):
        assert main(line.split()) == 0
        return "".join(capsys.readouterr())

    run("keygen k")
    run("convert m one.aiot --files --new-key-file k")
    assert "file vocab.txt: 3 B" in run("inspect one.aiot --key-file k")
    assert '"vocab.txt": 3' in run("inspect one.aiot --key-file k --json")
    assert run("verify one.aiot --key-file k") == "2 tensors and 2 files verified\n"
    assert run("unpack one.aiot out --key-file k") == "out/config.json\nout/vocab.txt\n"
    assert read_tree(tmp_path / "out") == SMALL
    convert = "convert one.aiot w.safetensors --key-file k --decrypt"
    assert "; --files writes them beside it, and --no-files drops" in run(convert)
    assert "warning" not in run(f"{convert} --no-files")
