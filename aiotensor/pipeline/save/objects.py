"""Writes one object from a generator of buffers, within the client's budget."""

from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from typing import TypeAlias

from aiotensor.core.errors import error_context
from aiotensor.drivers.base import Buffers
from aiotensor.drivers.commit import Commit
from aiotensor.pipeline.resources import Location

CloseInput: TypeAlias = Callable[[], Awaitable[object]] | None
"""Closes the checkpoint that a save reads from, once all of it has been read.

That may be the very file that the commit replaces, and on NFS an open file is not replaced in one
step.
"""


async def write_object(
    location: Location,
    url: str,
    buffers: AsyncGenerator[Buffers],
    *,
    size: int | None,
    overwrite: bool,
    durable: bool,
    if_version: str | None = None,
    commit: Commit | None = None,
    close_input: CloseInput = None,
    is_exact: bool = True,
) -> None:
    """Write `buffers` as one object, atomically, and close the generator.

    Memory that the driver needs for its own buffers is reserved from the budget meanwhile. `size`
    is None if the application supplies the data as it goes. With `if_version`, the write replaces
    only that version of the object. `commit` receives the state in which the write ends.
    Without `is_exact`, `size` is only an upper bound.
    """
    budget = location.resources.budget
    with error_context(url):
        buffer_nbytes = location.store.write_buffer_nbytes(size, budget.limit // 2)
    if close_input:
        buffers = _followed_by(buffers, close_input)
    async with budget.reserve(buffer_nbytes, may_wait=size is not None), aclosing(buffers):
        await location.store.write(
            url,
            buffers,
            size=size if is_exact else None,
            overwrite=overwrite,
            durable=durable,
            if_version=if_version,
            buffer_nbytes=buffer_nbytes,
            commit=commit,
        )


async def _followed_by(
    buffers: AsyncGenerator[Buffers], action: Callable[[], Awaitable[object]]
) -> AsyncGenerator[Buffers]:
    async with aclosing(buffers):
        async for buffer in buffers:
            yield buffer
    await action()
