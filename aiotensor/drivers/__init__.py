"""Drivers read and write the bytes of objects. There is one driver for each kind of store.

Nothing here knows about tensors or file formats, and the package imports only `core`. Its public
names, `Driver`, `Source` and `register_driver`, are exported by `aiotensor`.

Shared by all drivers:

- `base`: the contract that a driver implements. Read it first.
- `registry`: finds the driver for a URL scheme.
- `pool`: keeps a client's drivers alive between calls.
- `store`: wraps a driver with retries, defaults and statistics. Higher layers use this wrapper.
- `retry`: the retry loop and its backoff.
- `scope`: tells a driver the URL, retry limit and counters of the current operation.
- `net`: pooled TCP and TLS connections that receive directly into the caller's buffer.
- `spool`: a temporary copy of an object that can only be read sequentially.

The drivers:

- `file`: local paths and file:// URLs.
- `fileobj`: a binary file object that the caller has opened.
- `memory`: memory:// URLs, for tests.
- `http`, `s3`, `redis` and `hub` (hf:// URLs): remote stores.
- `fsspec_bridge`: every other scheme that fsspec knows.
"""
