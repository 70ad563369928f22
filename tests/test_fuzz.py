"""A short run of the fuzzer, which keeps it working."""

import pytest

import aiotensor
from harness import fuzz


@pytest.mark.parametrize("target", fuzz.TARGETS)
async def test_a_short_run_finds_nothing(target):
    outcome = await fuzz.fuzz(target, range(150))
    assert not outcome.findings
    assert 0 < outcome.loaded < outcome.runs


async def test_an_unnamed_error_is_a_finding(monkeypatch):
    async def fail(*args, **options):
        raise KeyError

    def break_loading(number):
        monkeypatch.setattr(aiotensor, "load", fail)

    [finding] = (await fuzz.fuzz("gguf", range(30), on_run=break_loading)).findings
    assert finding.startswith("KeyError")
