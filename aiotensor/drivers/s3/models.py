"""botocore's description of S3: megabytes of JSON, which take longer to read than most loads."""

import os
from collections.abc import Callable
from functools import cache
from typing import Any

import msgspec
from aiobotocore.session import AioSession
from botocore.loaders import JSONFileLoader

from aiotensor._collector import making_lasting_objects


class _QuickFiles(JSONFileLoader):  # type: ignore[misc]
    """botocore's own decoding holds the GIL, and so the caller's loop, for 25 ms a file."""

    def _load_file(self, full_path: str, open_method: Callable[..., Any]) -> Any:
        if not os.path.isfile(full_path):
            return None
        with open_method(full_path, "rb") as file:
            return msgspec.json.decode(file.read())


@cache
def shared_loader() -> Any:
    loader = AioSession().get_component("data_loader")
    loader.file_loader = _QuickFiles()
    with making_lasting_objects():
        loader.load_data_with_path("endpoints")
        for model in ("service-2", "endpoint-rule-set-1"):
            loader.load_service_model("s3", model, api_version=None)
    return loader
