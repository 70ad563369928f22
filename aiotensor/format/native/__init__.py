"""aiotensor's own format, `.aiot`, which docs/aiot-format.md and docs/security.md specify.

A file consists of a header, the tensors' data, the index, a key block if it is encrypted, and a
trailer. This package may import `aiotensor.core` and the shared modules of `aiotensor.format`.

- `layout`: the constants and records that the reader and the writer share.
- `nodes`: how the index stores a tree.
- `reader` and `writer`: parsing a file, and laying one out.
- `sharded`: assembling tensors whose data is in other files.
- `encryption`: ciphers and key slots. It is imported only when needed.
"""
