"""The driver for http:// and https:// URLs, and the HTTP stack that S3 and the hub share.

From the top down:

- `driver`: the driver and its storage options.
- `source`: reads one version of an object, by ranges if the server supports them.
- `route`: follows redirects, keeps credentials on their host and renews expired URLs.
- `transport`: sends one request through one of the two clients.
- `socket_client`: the default client, which moves a body straight to or from its buffer.
- `aiohttp_client`: the client for proxies and for `in_place=False`.
- `response`: the interface of a response, and the meaning of its status and headers.

This package may import `core` and the shared modules of `drivers`.
"""
