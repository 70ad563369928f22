"""Reads this process's resident memory from /proc. Linux only."""

import re
from pathlib import Path


def _status_nbytes(field: str) -> int:
    found = re.search(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())
    assert found
    return int(found[1]) << 10


def resident_nbytes() -> int:
    return _status_nbytes("VmRSS")


def peak_nbytes() -> int:
    """Return the highest resident memory since the last `reset_peak`."""
    return _status_nbytes("VmHWM")


def reset_peak() -> int:
    """Reset the peak to the current resident memory, and return that amount in bytes."""
    Path("/proc/self/clear_refs").write_text("5")  # see proc(5): 5 resets VmHWM
    return resident_nbytes()
