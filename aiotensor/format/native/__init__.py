"""The `.aiot` format, as docs/aiot-format.md and docs/security.md specify it."""
