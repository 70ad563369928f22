"""The plain values that `inspect` shows."""

import argparse
import json
import subprocess
import sys

import numpy
import torch

import aiotensor
from aiotensor.cli import main


def inspect(capsys, *words):
    assert main(["inspect", *map(str, words)]) == 0
    return capsys.readouterr().out


def test_values_are_short_and_escaped(path, capsys):
    state = {
        "w": torch.ones(2),
        "groups": [{"betas": (0.9, 0.99), "params": list(range(50))}],
        "step": 7,
        "a\x1b[2J": "\u202e" + "x" * 1000,
        "odd": [float("nan"), None, True, b"123", 1 << 20_000, {1}],
        "args": argparse.Namespace(dtype=torch.float16),
    }
    aiotensor.sync.save(state, path)
    assert json.loads(inspect(capsys, "--json", path))["values"] == {
        "step": 7,
        "a\x1b[2J": "\u202e" + "x" * 199 + "...",
        "odd": ["NaN", None, True, "<3 bytes>", "<integer of 20,001 bits>", "<set>"],
        "args.dtype": "torch.float16",
        "groups.0.betas": [0.9, 0.99],
        "groups.0.params": "<50 items>",
    }
    table = inspect(capsys, path)
    assert "\nvalue step: 7\n" in table and table.replace("\n", "").isprintable()
    assert inspect(capsys, "--root", "step", path).endswith("\nvalue: 7\n")


def test_nested_values_do_not_crowd_out_the_step(path, capsys):
    aiotensor.sync.save({"history": dict.fromkeys(range(500), 0.5), "step": 7}, path)
    listed = json.loads(inspect(capsys, "--json", path))
    assert (listed["values"]["step"], listed["values_omitted"]) == (7, 401)
    assert "401 more values" in inspect(capsys, path)


def test_the_values_of_a_torch_file_need_no_torch(path):
    torch.save({"w": torch.ones(2), "epoch": 3, "loss": numpy.float32(0.5)}, path)
    script = "import sys, aiotensor.cli as c; c.main(sys.argv[1:]); print('torch' in sys.modules)"
    command = [sys.executable, "-c", script, "inspect", path]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert result.stdout.endswith("value epoch: 3\nvalue loss: 0.5\nFalse\n"), result.stderr
