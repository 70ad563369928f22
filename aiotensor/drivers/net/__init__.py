"""Blocking TCP and TLS connections, which the HTTP and Redis drivers use from worker threads.

A thread that releases the GIL waits up to 5 ms to get it back whenever the application is running
Python. Everything here therefore moves a whole range in one blocking call, and a load uses enough
threads that their waits overlap.

- `pool`: keeps connections for reuse, and limits how many one server gets.
- `connection`: one connection: connecting, timeouts, and interrupting a blocked thread.
- `streams`: how bytes cross a connected socket, with or without TLS.
- `openssl`: TLS that decrypts a whole range without returning to Python.

This package imports only `aiotensor.core`.
"""
