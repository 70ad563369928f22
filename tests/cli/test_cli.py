"""The command line: its output, its exit codes, and how it reads keys."""

import json
import subprocess
import sys

import gguf
import numpy
import pytest
import torch

import aiotensor
from aiotensor.cli import main
from tests.support.compare import assert_same
from tests.support.samples import MIB, flipped, model


@pytest.fixture
def run(capsys):
    """A function that runs a command and returns its exit code and all of its output."""

    def run(*words):
        try:
            code = main(list(map(str, words)))
        except SystemExit as exit:
            code = exit.code
        captured = capsys.readouterr()
        assert captured.err.count("\n") == bool(code)
        return code, captured.out + captured.err

    return run


def test_inspect(run, store):
    name = "a\x1b[2J\nb\u202e"
    aiotensor.sync.save(model() | {name: torch.ones(2, 3)}, "test://m", metadata={name: name})
    code, table = run("inspect", "test://m")
    assert (
        code == 0
        and "6 tensors, 12.6 MB" in table
        and r"a\x1b[2J\nb\u202e  float32  [2, 3]" in table
    )
    listed = run("inspect", "--json", "test://m")[1]
    assert json.loads(listed)["tensors"][name] == {
        "dtype": "float32",
        "shape": [2, 3],
        "nbytes": 24,
    }
    assert (table + listed).replace("\n", "").isprintable() and store.read_nbytes <= 4 * 65536


def test_inspect_shows_typed_metadata_and_raw_shapes(run, tmp_path):
    writer = gguf.GGUFWriter(path := tmp_path / "m.gguf", "llama")
    writer.add_block_count(32)
    writer.add_float32("odd", float("inf"))
    writer.add_array("words", ["a", "b"])
    writer.add_tensor("q", numpy.zeros((2, 34), "u1"), raw_dtype=gguf.GGMLQuantizationType.Q8_0)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    table = run("inspect", path)[1]
    assert "metadata llama.block_count (uint32): 32\n" in table
    assert "uint8 (raw Q8_0)  [2, 34] (raw [2, 32])" in table
    listed = json.loads(run("inspect", "--json", path)[1])
    assert listed["metadata_types"]["words"] == "array[string]"
    assert listed["metadata"] == {
        "general.architecture": "llama",
        "llama.block_count": 32,
        "odd": "Infinity",
        "words": ["a", "b"],
    }


def test_inspect_loads_no_heavy_library(tmp_path):
    torch.save(model(), path := tmp_path / "model.pt")
    command = [sys.executable, "-X", "importtime", "-m", "aiotensor", "inspect", path]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("| ")[2].strip() for line in result.stderr.splitlines()}
    assert "embed" in result.stdout and not imported & {"torch", "numpy", "aiohttp", "cryptography"}


def test_keys_from_files_and_the_environment(run, tmp_path, path, monkeypatch):
    key, plaintext = tmp_path / "key", tmp_path / "plaintext.safetensors"
    assert run("keygen", key)[0] == 0 and key.stat().st_mode & 0o777 == 0o600
    assert run("keygen", key)[0] == 9
    key.write_text(key.read_text(), "utf-8-sig", newline="\r\n")
    torch.save(
        {f"module.{name}": tensor for name, tensor in model().items()}, source := tmp_path / "m.pt"
    )
    assert run("convert", source, path, "--strip-prefix=module.", "--new-key-file", key)[0] == 0
    monkeypatch.setenv("PHRASE", "open sesame")
    assert run("rekey", path, "--key-file", key, "--new-passphrase-env", "PHRASE")[0] == 0
    assert run("verify", path, "--key-file", key)[0] == 8
    assert run("verify", path, "--passphrase-env=PHRASE") == (0, "5 tensors verified\n")
    assert run("convert", path, plaintext, "--passphrase-env=PHRASE")[0] == 2
    assert (
        run(
            "convert",
            path,
            plaintext,
            "--passphrase-env=PHRASE",
            "--decrypt",
            "--max-shard-bytes=2MB",
        )[0]
        == 0
    )
    assert_same(aiotensor.sync.load(plaintext), model())
    for flag in ("--key", "--key-env", "--key-file", "--passphrase"):
        code, message = run("verify", path, flag, "hunter2")
        assert code == 2 and "hunter2" not in message


def test_exit_codes(run, path):
    assert run("verify", path)[0] == 3
    path.write_text("<html>")
    assert run("inspect", path)[0] == 6
    aiotensor.sync.save(model(), path)
    assert (
        run("verify", path, "--select", "nothing")[0] == run("verify", path, "-o", "nope=1")[0] == 2
    )
    assert "limited by: " in run("bench", path)[1]
    path.write_bytes(flipped(path.read_bytes(), MIB))
    assert run("verify", path)[0] == 7
    aiotensor.sync.save(model(), path, format="tvm")
    assert run("verify", path) == (0, "0 tensors verified; 5 have no checksums\n")
    assert run("verify", path, "--required")[0] == 7
