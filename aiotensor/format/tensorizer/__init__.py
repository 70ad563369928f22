"""Reading tensorizer's `.tensors` format, data versions 1 to 5.

A file has a prologue, an index, and then a record for each tensor: a header followed by the data.
This package may import `aiotensor.core` and the shared modules of `aiotensor.format`.

- `reader`: the prologue and the index.
- `records`: a record's header, which has the tensor's hashes and encryption parameters.
"""
