"""botocore's description of S3: megabytes of JSON, which take longer to read than most loads."""

import gzip
from functools import cache
from pathlib import Path
from typing import Any

import msgspec
from aiobotocore.session import AioSession
from botocore.loaders import JSONFileLoader

from aiotensor._collector import making_lasting_objects


class _QuickFiles(JSONFileLoader):  # type: ignore[misc]
    """botocore's own decoding holds the GIL, and so the caller's loop, for 25 ms a file."""

    def load_file(self, file_path: str) -> Any:
        if (plain := Path(f"{file_path}.json")).is_file():
            return msgspec.json.decode(plain.read_bytes())
        if (packed := Path(f"{file_path}.json.gz")).is_file():
            return msgspec.json.decode(gzip.decompress(packed.read_bytes()))
        return None


@cache
def shared_loader() -> Any:
    loader = AioSession().get_component("data_loader")
    loader.file_loader = _QuickFiles()
    with making_lasting_objects():
        loader.load_data_with_path("endpoints")
        for model in ("service-2", "endpoint-rule-set-1"):
            loader.load_service_model("s3", model, api_version=None)
    return loader
