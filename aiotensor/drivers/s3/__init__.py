"""The driver for s3:// URLs.

aiobotocore finds credentials and signs requests, and the HTTP driver's transport sends them. Reads
need it only once a minute: they are range requests to a presigned URL.

- `driver`: the driver and its storage options.
- `api`: runs S3's operations on an event loop of their own.
- `session`: aiobotocore's session and clients, which are kept between calls.
- `route`: presigns the URL for reads, and signs it again when necessary.
- `upload`: one save, as a single PUT or a multipart upload.
- `parts`: the sizes and buffers of an upload's parts.
- `errors`: translates the errors of S3 and botocore.

This package may import `core`, `drivers.http` and the shared modules of `drivers`.
"""

from importlib.util import find_spec

if not find_spec("aiobotocore"):
    raise ImportError("s3:// URLs need the s3 extra: pip install 'aiotensor[s3]'")
