"""Looks at what a folder of the `folder` fixture holds."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

from aiotensor.api.client import locate


def names_in(folder):
    """Return the names of all the objects in a folder, hidden ones too."""

    async def list_names():
        async with locate(f"{folder}/", None, None) as location:
            return set(await location.store.all_names(location.url))

    with ThreadPoolExecutor(1) as thread:  # the caller may be running a loop
        return thread.submit(asyncio.run, list_names()).result()
