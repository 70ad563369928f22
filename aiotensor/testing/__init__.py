"""Test support for the authors of drivers.

`DriverConformance` is the test suite that every driver must pass. docs/drivers.md shows how to use
it. Importing this package does not import pytest.
"""

from aiotensor.testing._conformance import DriverConformance

# Documentation and reprs should show the public import path, not the private module.
DriverConformance.__module__ = "aiotensor.testing"

__all__ = ["DriverConformance"]
