"""s3:// URLs. aiobotocore signs and uploads; reads are signed ranges over the HTTP transport."""

from importlib.util import find_spec

if not find_spec("aiobotocore"):
    raise ImportError("s3:// URLs need the s3 extra: pip install 'aiotensor[s3]'")
