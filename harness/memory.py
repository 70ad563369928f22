"""This process's resident memory, on Linux."""

import re
from pathlib import Path


def _status_nbytes(field: str) -> int:
    found = re.search(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())
    assert found
    return int(found[1]) << 10


def resident_nbytes() -> int:
    return _status_nbytes("VmRSS")


def peak_nbytes() -> int:
    return _status_nbytes("VmHWM")


def reset_peak() -> int:
    """Gives what is resident now."""
    Path("/proc/self/clear_refs").write_text("5")
    return resident_nbytes()
