"""The conformance suite for drivers; docs/drivers.md shows its use."""

from aiotensor.testing._conformance import DriverConformance

__all__ = ["DriverConformance"]
