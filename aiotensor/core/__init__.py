"""General building blocks that know nothing about checkpoints, formats or tensors.

This is the lowest layer: every other package may import it, and it imports none of them.

- `blocking_loop`: the event loop behind the blocking calls, which is safe against Ctrl-C.
- `checks`: validation of numeric and boolean options.
- `errors`: the public error classes, and helpers that add a URL to them or translate `OSError`.
- `fileio`: positional reads and writes on a file descriptor, and the state of the page cache.
- `kept_open`: keeps an async context manager open without a `with` block.
- `key_files`: reads keys and passphrases from files and environment variables.
- `loop_thread`: an event loop that runs on its own thread, for a driver's client library.
- `loops`: the classes of the event loops in `blocking_loop` and `loop_thread`.
- `memory`: buffer addresses, anonymous memory maps and huge pages.
- `sizes`: parsing and formatting sizes such as "5GB".
- `stats`: the counters behind `Client.stats`.
- `stray_errors`: translates the errors that any line can raise, such as `MemoryError`.
- `tasks`: running and cancelling asyncio tasks without leaving any behind.
- `threads`: the worker pool and the number of usable cores.
- `tracebacks`: stops a stored exception from keeping tensors and keys alive.
- `urls`: splitting, joining and redacting URLs as text.
"""
