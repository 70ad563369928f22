"""The driver for redis:// and rediss:// URLs, on a single server or a cluster.

An object is stored as many values of about 1 MiB, and one small value that points to them. redis-py
sends the small commands and knows a cluster's topology. The large values move over the driver's own
sockets, which avoids copies.

- `driver`: the driver, its storage options and the source that reads an object.
- `layout`: URLs, and the keys and values that hold an object.
- `commit`: the protocol that saves or deletes an object atomically.
- `journal`: finds the chunks that a killed writer left in a cluster.
- `tls`: the TLS options.
- `server`: redis-py, running on an event loop of its own.
- `socket_client`: GET, GETRANGE and SET of large values, without copies.
- `tensorizer`: reads the keys that tensorizer's `to_redis` writes.

This package may import `core` and the shared modules of `drivers`.
"""
