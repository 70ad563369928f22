"""The disk cache behind `Client(cache_dir=...)`. Nothing here is public.

The cache holds the bytes of remote objects exactly as they are stored, so a load decrypts and
verifies cached bytes like any others. Several processes can share one cache. A failure of the
cache never fails a load: the bytes then come from the store.

- `reader`: reads an open object through the cache. The pipeline uses only this module.
- `entry`: the file that caches one version of one object.
- `folder`: naming, opening and evicting those files.

This package may import `drivers`, `format` and `core`.
"""
