"""Moves the bytes of checkpoints between stores and memory, within a memory budget.

This private layer joins `drivers`, which move bytes, to `format`, which says what the bytes mean.
It may import those two, `cache` and `core`. It never imports torch: `aiotensor.tensors` supplies
the code that touches tensors, through the `Materializer` and `TensorSource` protocols.

Start with the two subpackages, whose docstrings walk through a whole call:

- `load`: from an open checkpoint to filled tensors.
- `save`: from tensors to a committed checkpoint.

The modules around them:

- `resources`: what the calls of one client share, such as the workers and the budget.
- `budget`: the client's memory limit, leases on it, and the pool of staging buffers.
- `open`: from a URL to a manifest and the open objects that it refers to.
- `open_options`: the options of opening, and the checks for `verify`, `expect` and `trust`.
- `companions`: finds and reads the companion files of an open checkpoint.
- `removal`: deletes a checkpoint with its shards.
- `selection`: the options that choose, slice and rename tensors by their flat names.
- `patterns`: matches names against the globs and regular expressions of `select`.
- `keys`: the public types that the `key` option takes.
- `keyring`: uses the caller's keys to unlock a file, or to create the key slots of a new one.
- `prefetch`: fills a few buffers ahead of the driver that writes them.
- `progress`: the `progress` option.
"""
