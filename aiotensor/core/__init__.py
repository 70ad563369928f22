"""General building blocks that know nothing about checkpoints, formats or tensors.

This is the lowest layer: every other package may import it, and it imports none of them.

- `checks`: validation of numeric and boolean options.
- `errors`: the public error classes, and helpers that add a URL to them or translate `OSError`.
- `fileio`: positional reads and writes on a file descriptor, and the state of the page cache.
- `loop_thread`: an event loop that runs on its own thread.
- `memory`: buffer addresses, anonymous memory maps and huge pages.
- `stats`: the counters behind `Client.stats`.
- `tasks`: running and cancelling asyncio tasks without leaving any behind.
- `threads`: the worker pool and the number of usable cores.
- `tracebacks`: stops a stored exception from keeping tensors and keys alive.
- `urls`: splitting, joining and redacting URLs as text.
"""
