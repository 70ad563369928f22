"""The driver for local files. It imports only `core` and the driver contract, `drivers.base`.

- `driver`: `FileDriver` and `FileSource`.
- `direct_io`: reads that bypass the page cache.
- `replace`: publishing a finished file in one atomic step.
"""
