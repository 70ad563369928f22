"""The disk cache behind `Client(cache_dir=...)`. Private.

It holds objects' bytes as they are stored, so they are decrypted and verified like any others.
Nothing that goes wrong with it fails a load: the bytes then come from the store.
"""
