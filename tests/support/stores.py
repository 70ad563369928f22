"""Looks at what a store holds."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from aiotensor.api.client import locate
from harness.stores import BUCKET


def names_in(folder):
    """Return the names of all the objects in a folder, hidden ones too."""

    async def list_names():
        async with locate(f"{folder}/", None, None) as location:
            return set(await location.store.all_names(location.url))

    with ThreadPoolExecutor(1) as thread:  # the caller may be running a loop
        return thread.submit(asyncio.run, list_names()).result()


def open_uploads(s3, key):
    """Return the IDs of the uploads to `key` that are neither completed nor aborted."""
    found = []
    for upload in s3.list_multipart_uploads(Bucket=BUCKET, Prefix=key).get("Uploads", []):
        # MinIO lists an aborted upload again if one of its parts was still being stored.
        with suppress(s3.exceptions.NoSuchUpload):
            s3.list_parts(Bucket=BUCKET, Key=upload["Key"], UploadId=upload["UploadId"])
            found.append(upload["UploadId"])
    return found
