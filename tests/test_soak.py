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
    assert usages[-1]["descriptors"] < 300 and usages[-1]["threads"] < 120  # the pools' sizes
