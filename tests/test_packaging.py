"""Tests what a new user does first: installing the package, and running the demo."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import aiotensor

CHECKOUT = Path(__file__).parent.parent
# Prints where `py.typed` is, which shows that it was packaged and which copy was imported.
SCRIPT = """
import pathlib, torch, aiotensor
aiotensor.sync.save({"w": torch.ones(2)}, "model.aiot")
assert aiotensor.sync.load("model.aiot")["w"].tolist() == [1, 1]
print(pathlib.Path(aiotensor.__file__).with_name("py.typed").resolve(strict=True))
"""


def run(*command, **options):
    """Run a command that must succeed, and return its standard output."""
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_an_installed_copy_saves_and_loads(tmp_path, origin):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(CHECKOUT / "aiotensor", source / "aiotensor")
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(CHECKOUT / name, source)
    pip = [sys.executable, "-m", "pip", "--quiet"]
    offline = ["--no-deps", "--no-index", "--no-build-isolation"]
    if origin == "wheel":
        run(*pip, "wheel", *offline, source, cwd=tmp_path)
        [package] = tmp_path.glob("*.whl")
    else:
        git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        for arguments in ("init", "add .", "commit --no-gpg-sign --message=test"):
            run(*git, *arguments.split(), cwd=source)
        package = f"git+{source.as_uri()}"
    run(*pip, "install", *offline, "--target", site, package, cwd=tmp_path)
    assert run(sys.executable, "-c", SCRIPT, cwd=site).startswith(str(site.resolve()))

    environment = os.environ | {"PYTHONPATH": str(site)}
    version = run(site / "bin" / "aiotensor", "--version", cwd=tmp_path, env=environment)
    assert version.strip() == aiotensor.__version__


def test_the_demo_loads_and_verifies_a_model():
    assert "verified" in run(sys.executable, "-m", "examples.demo", "--layers=0", cwd=CHECKOUT)
