"""Writes companion files as objects of their own: beside a checkpoint, or into a folder.

Each file is replaced in one step, but a store cannot replace several at once. A save therefore
writes them after its commit, so that a save that fails earlier changes nothing.
"""

from collections.abc import AsyncGenerator, Collection, Mapping
from contextlib import suppress

from aiotensor.core.errors import (
    AccessError,
    AiotensorError,
    NotFoundError,
    already_exists,
    error_context,
)
from aiotensor.core.tasks import map_concurrently
from aiotensor.core.warnings import list_names
from aiotensor.drivers.base import Buffers
from aiotensor.pipeline.open import MAX_CONCURRENT_OPENS
from aiotensor.pipeline.resources import Location
from aiotensor.pipeline.save.objects import write_object


class FilesBeside:
    """The files to write in the folder of `location.url`."""

    def __init__(
        self, location: Location, files: Mapping[str, bytes], *, overwrite: bool, durable: bool
    ) -> None:
        if files and not location.store.has_folders:
            raise ValueError("a file object has no folder for companion files; .aiot holds them")
        self._location = location
        self._files = files
        self._overwrite = overwrite
        self._durable = durable
        self._urls = {name: location.store.sibling(location.url, name) for name in files}

    async def check(self, reserved: Collection[str] = ()) -> None:
        """Raise if a file may not be written. `reserved` are the names of the weights' files."""
        for name in self._files:
            if name.partition("/")[0] in reserved:
                raise ValueError(f"the companion file {name!r} would replace the checkpoint")
        if not self._overwrite:
            await map_concurrently(list(self._files), self._check_absent, MAX_CONCURRENT_OPENS)

    async def _check_absent(self, name: str) -> None:
        with suppress(NotFoundError, AccessError):  # credentials may allow writing but not reading
            async with self._location.store.open(self._urls[name]):
                with error_context(self._urls[name]):
                    raise already_exists()

    async def write(self, done_before: str = "") -> None:
        """Write the files. An error lists those that are left, after the text `done_before`."""
        remaining = dict.fromkeys(self._files)

        async def write_file(name: str) -> None:
            content = self._files[name]
            await write_object(
                self._location,
                self._urls[name],
                _one_buffer(content),
                size=len(content),
                overwrite=self._overwrite,
                durable=self._durable,
            )
            del remaining[name]

        try:
            await map_concurrently(list(self._files), write_file, MAX_CONCURRENT_OPENS)
        except AiotensorError as error:
            left = f"{done_before}{list_names(list(remaining))} may not have been written"
            error.args = (f"{error.args[0] if error.args else ''}; {left}",)
            raise


async def _one_buffer(content: bytes) -> AsyncGenerator[Buffers]:
    if content:
        yield memoryview(bytearray(content))  # drivers may need the address of a writable buffer
