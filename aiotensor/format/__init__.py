"""Bytes to manifests and back, one module per format. Private; no I/O, asyncio or torch."""
