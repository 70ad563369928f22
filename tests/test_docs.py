"""Runs the code in the manual, and checks its links.

The blocks of a page run in order, in one empty folder:

- `python` blocks share their variables, and can use `await` at the top level.
- A `python` block that starts with `# Save this as NAME` is written to that file instead.
- `sh` blocks run only in the guides. On other pages they install software or use remote stores.
"""

import ast
import inspect
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import aiotensor

ROOT = Path(__file__).parent.parent
GUIDES = sorted(ROOT.glob("docs/guides/*.md"))
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *GUIDES]


def runnable_blocks(page):
    """Return `(language, source)` for each block of the page that the test runs."""
    languages = "python|sh" if page in GUIDES else "python"
    return re.findall(rf"^```({languages})\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def run_shell(script):
    """Run a `sh` block against this checkout, which does not have to be installed."""
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"PATH": path, "PYTHONPATH": str(ROOT)}
    define_command = f'aiotensor() {{ {shlex.quote(sys.executable)} -m aiotensor "$@"; }}\n'
    subprocess.run(["sh", "-eu", "-c", define_command + script], env=environment, check=True)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("page", list(filter(runnable_blocks, PAGES)), ids=lambda page: page.name)
async def test_the_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    variables = {"__name__": "manual"}
    for language, source in runnable_blocks(page):
        if language == "sh":
            run_shell(source)
        elif save_as := re.match(r"# Save this as (\S+)\n", source):
            Path(save_as[1]).write_text(source)
        else:
            code = compile(source, page.name, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
            result = eval(code, variables)
            if inspect.iscoroutine(result):
                await result
    assert "aiotensor" in variables


def anchors_of(page):
    """Return the anchor that GitHub creates for each heading of the page."""
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_has_a_target(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            assert anchor in anchors_of(target)


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    paths = [str(page.relative_to(ROOT)) for page in PAGES]
    assert [path for path in paths if f"]({path})" not in readme] == ["README.md"]


def test_every_public_name_is_in_the_manual():
    manual = "".join(page.read_text() for page in PAGES)
    assert [name for name in aiotensor.__all__ if name not in manual] == ["__version__"]
