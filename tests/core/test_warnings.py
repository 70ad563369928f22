"""A call's warnings reach the caller once, in the caller's thread and at the caller's line."""

import asyncio
import warnings

import pytest
import torch

import aiotensor
from aiotensor.core.warnings import list_names, warn


def complain(name, tensor):
    warn("the same")
    warn(f"about {name}")
    return tensor


@pytest.fixture
def path(path):
    aiotensor.sync.save({"a": torch.ones(2), "b": torch.ones(2)}, path)
    return path


@pytest.mark.parametrize("blocking", [False, True])
async def test_messages_from_workers_become_one_warning_at_the_callers_line(path, blocking):
    with pytest.warns(aiotensor.AiotensorWarning) as caught:
        if blocking:
            aiotensor.sync.load(path, transform=complain)
        else:
            await aiotensor.load(path, transform=complain)
    [warning] = caught
    assert sorted(str(warning.message).splitlines()) == ["about a", "about b", "the same"]
    assert warning.filename == __file__


async def test_concurrent_calls_keep_their_warnings_apart(path):
    with warnings.catch_warnings():
        warnings.simplefilter("error", aiotensor.AiotensorWarning)
        noisy, quiet = await asyncio.gather(
            aiotensor.load(path, transform=complain), aiotensor.load(path), return_exceptions=True
        )
    assert isinstance(noisy, aiotensor.AiotensorWarning)
    assert list(quiet) == ["a", "b"]


def test_long_lists_of_names_are_summarized():
    assert list_names(["a\n", "b"]) == r"'a\n', 'b'"
    assert list_names(["a", "b", "c"], limit=1) == "'a' and 2 more"
