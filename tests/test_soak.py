"""Runs a short soak test (see harness/soak.py), and checks its outcomes and resource usage."""

import os

import pytest

from harness import servers
from harness.soak import soak


async def test_a_short_soak():
    try:
        outcomes, usages = await soak(500)
    except servers.MissingServerError as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(str(error))
    assert min(outcomes[kind] for kind in ("load", "save", "cancelled", "retried requests")) > 0
    assert outcomes["TransportError"] + outcomes["SourceChangedError"] < 50
    # These bounds come from the sizes of the connection and thread pools.
    assert usages[-1]["descriptors"] < 300 and usages[-1]["threads"] < 120
