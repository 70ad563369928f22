"""The command line's errors and warnings speak of its own flags, and echo no secrets."""

import pytest
import torch

import aiotensor
from aiotensor.cli import main
from aiotensor.cli.messages import with_flags
from tests.support.samples import flipped

WEIGHTS = {"net.weight": torch.ones(2), "net.bias": torch.zeros(2)}


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    """A function that runs a command line, and returns its exit code and its standard error."""
    monkeypatch.chdir(tmp_path)
    aiotensor.sync.save(WEIGHTS, "m.aiot", metadata={"a": "b"})
    aiotensor.sync.save(WEIGHTS | {"step": 3}, "run.aiot")

    def run(line):
        try:
            code = main(line.split())
        except SystemExit as exit:
            code = exit.code
        return code, capsys.readouterr().err

    return run


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("convert run.aiot out.safetensors", "; --flat leaves out"),
        ("convert m.aiot out.params", "; --no-metadata leaves it out"),
        ("convert m.aiot run.aiot --no-overwrite", "--no-overwrite was given"),
        ("convert m.aiot out.onnx --max-shard-bytes 1kB", "cannot honour --max-shard-bytes"),
        ("convert m.aiot out.onnx --checksum blake3", "cannot honour --checksum"),
        ("convert m.aiot out.aiot --select x", "--select 'x' matches no tensor"),
        ("convert m.aiot out.aiot --rename net.bias=net.weight", "--rename gives both"),
        ("inspect m.aiot --root x", "--root 'x' names nothing"),
        ("verify m.aiot --expect 1", "--expect must be"),
        (f"convert m.aiot o --no-verify --expect blake3:{'0' * 64}", "with --no-verify"),
        ("rekey m.aiot", "--new-key-file"),
    ],
)
def test_errors_advise_flags(run, line, advice):
    code, message = run(line)
    assert code and advice in message and message.count("\n") == 1


def test_a_flag_of_another_command_is_advised_with_that_command(run, tmp_path):
    aiotensor.sync.save(WEIGHTS, path := tmp_path / "m.safetensors")
    path.write_bytes(flipped(path.read_bytes(), path.stat().st_size - 1))
    assert "`convert --no-verify`" in run("verify m.safetensors")[1]
    assert "with --no-verify" in run("convert m.safetensors out.aiot")[1]


def test_names_and_paths_are_not_rewritten():
    message = "runs/flat=True: the file's 'a flat=True b' and \"it's root='x'\" need flat=True"
    assert with_flags(message, {"--flat"}) == message.removesuffix("flat=True") + "--flat"


@pytest.mark.parametrize(
    ("flags", "warning"),
    [
        ("--rename net.wieght=w", "'net.wieght' matches no tensor; did you mean 'net.weight'?"),
        ("--rename net.bias=b --rename x=y", "--rename 'x' matches no tensor"),
        ("--strip-prefix module.", "--strip-prefix 'module.' matches no tensor"),
    ],
)
def test_a_rename_that_matches_nothing_is_reported(run, flags, warning):
    code, message = run(f"convert m.aiot out.aiot {flags}")
    assert code == 0 and warning in message and message.count("\n") == 1
    assert run("convert m.aiot out.aiot --rename net.bias=b --strip-prefix net.") == (0, "")


def test_each_warning_is_one_plain_line(run):
    code, message = run("convert run.aiot out.gguf --strip-prefix net.")
    suffix, values = message.splitlines()
    assert code == 0 and ".py" not in message and "Warning" not in message
    assert suffix.startswith("aiotensor: warning: ") and suffix.endswith("--format 'aiot'")
    assert values.startswith("aiotensor: warning: left out the values 'step'")
    assert run("convert run.aiot out.gguf --strip-prefix net. --flat --format aiot") == (0, "")


def test_convert_keeps_blake3(run):
    aiotensor.sync.save(WEIGHTS, "m.aiot", checksum="blake3")
    assert run("convert m.aiot out.aiot") == (0, "")
    with aiotensor.sync.open("out.aiot") as checkpoint:
        assert run(f"verify out.aiot --expect {checkpoint.digest}") == (0, "")


@pytest.mark.parametrize(
    "line",
    [
        "inspect m.aiot http://127.0.0.1:1/m?sig=hunter2",
        "http://user:hunter2@127.0.0.1:1/m",
        "inspect m.aiot --opton secret_access_key=hunter2",
        "inspect m.aiot --opton=token=hunter2",
        "inspect m.aiot -phunter2",
        "inspect m.aiot --json=token=hunter2",
        "convert m.aiot o --format http://127.0.0.1:1/m?sig=hunter2",
    ],
)
def test_a_bad_command_line_is_not_echoed_with_its_secrets(run, line):
    code, message = run(line)
    assert code == 2 and "hunter2" not in message
