"""`exists`, `delete` and `list_checkpoints`, which look after the checkpoints of a store."""

from __future__ import annotations

import os
import re
from contextlib import aclosing, suppress

from aiotensor.api.client import AnyClient, locate
from aiotensor.api.docstrings import with_option_docs
from aiotensor.api.options import StorageOptions
from aiotensor.core import urls
from aiotensor.core.calls import public_call
from aiotensor.core.checks import check_flags
from aiotensor.core.errors import AccessError, FormatError, NotFoundError, error_context
from aiotensor.core.tasks import map_concurrently
from aiotensor.drivers.store import Store
from aiotensor.format import folders
from aiotensor.format.encoding import is_generated_name
from aiotensor.format.native import layout
from aiotensor.pipeline.keys import Keys, checked_keys
from aiotensor.pipeline.open import MAX_CONCURRENT_OPENS, ManifestLoader
from aiotensor.pipeline.removal import Removal

# A name like "latest" or "epoch-2.5" says nothing of the content. A save makes such a file .aiot.
_NAME_WITHOUT_SUFFIX = re.compile(r"[^.]+(\.\d[^.]*)*")


@with_option_docs
@public_call
async def exists(
    url: str | os.PathLike[str], *, client: AnyClient = None, storage_options: StorageOptions = None
) -> bool:
    """Return whether a load would find something at the URL.

    The content is not read, so no key is needed. A folder exists if it holds a checkpoint.

    Args:
        url: A local path, or a URL such as `s3://bucket/model.aiot`.

    Raises:
        AccessError: The store refused to say. A bucket that may not be listed does that for
            every missing object.
        TransportError: The store failed or was out of reach, after any retries.
        TypeError, ValueError: An argument is wrong.

    Example:
        assert not await aiotensor.exists("model.aiot")
        await aiotensor.save(torch.nn.Linear(8, 4), "model.aiot")
        assert await aiotensor.exists("model.aiot")
    """
    async with (
        locate(url, client, storage_options) as location,
        aclosing(ManifestLoader(location.store, location.resources)) as loader,
    ):
        try:
            with error_context(location.url):
                await loader.open_main_file(location.url)
        except NotFoundError:
            return False
        except FormatError:  # a folder with several checkpoints
            pass
        return True


@with_option_docs
@public_call
async def delete(
    url: str | os.PathLike[str],
    *,
    missing_ok: bool = False,
    key: Keys = None,
    client: AnyClient = None,
    storage_options: StorageOptions = None,
) -> None:
    """Delete a checkpoint with its shards, and what interrupted saves to its URL have left.

    The index goes first, so no load finds half a checkpoint. If the call is interrupted, repeat it
    with `missing_ok=True`. Companion files beside the weights stay, because others may share them.
    Of a symbolic link, only the link is removed.

    Args:
        url: The checkpoint: a local path, or a URL on a store that can delete. A folder is
            refused.
        missing_ok: If true, it is no error that nothing is stored at the URL.
        key: The key of an encrypted checkpoint. It is needed only to find the shards, so a
            single file can be deleted without it, if its folder can be listed.

    Raises:
        NotFoundError: Nothing is stored at the URL.
        WrongKeyError: The key is wrong, or it is missing and there may be shards.
        FormatError: The object has neither the content nor the name of a checkpoint.
        AccessError, TransportError: The store refused the operation, or failed.
        TypeError, ValueError: An argument is wrong, or the store cannot delete.

    Example:
        await aiotensor.save(torch.nn.Linear(8, 4), "model.aiot", max_shard_bytes=100)
        await aiotensor.delete("model.aiot")
    """
    check_flags(missing_ok=missing_ok)
    async with locate(url, client, storage_options) as location:
        with error_context(location.url):
            if not await Removal(location, checked_keys(key)).delete() and not missing_ok:
                raise NotFoundError("not found")


@with_option_docs
@public_call
async def list_checkpoints(
    folder: str | os.PathLike[str],
    *,
    client: AnyClient = None,
    storage_options: StorageOptions = None,
) -> list[str]:
    """List the checkpoints in a folder, without their shards, and without temporary files.

    Checkpoints are recognized by the endings of their names. A file with no ending counts if it is
    an .aiot file. Subfolders are not searched.

    Args:
        folder: A local path, or a URL such as `s3://bucket/run`.

    Returns:
        The URL to load for each checkpoint, in the order of their names, with numbers compared
        by value. The list is empty if the folder does not exist.

    Raises:
        ValueError: The store cannot list a folder, as a web server cannot, or may not.
        AccessError, TransportError: The store refused the operation, or failed.

    Example:
        await aiotensor.save(torch.nn.Linear(8, 4), "run/last.aiot", max_shard_bytes=100)
        assert await aiotensor.list_checkpoints("run") == ["run/last.aiot"]
    """
    async with locate(urls.as_folder(os.fsdecode(folder)), client, storage_options) as location:
        store = location.store
        names: list[str] | None = []
        with suppress(NotFoundError):
            names = await store.all_names(location.url)
        if names is None:
            raise ValueError(f"the store cannot list {urls.redact(location.url)}, or may not")
        named = set(await location.resources.workers.run(folders.checkpoints_among, names))
        unnamed = [
            n for n in names if _NAME_WITHOUT_SUFFIX.fullmatch(n) and not is_generated_name(n)
        ]
        candidates = sorted({*named, *unnamed}, key=_natural_order)

        async def is_checkpoint(name: str) -> bool:
            url = store.sibling(location.url, name)
            if store.is_local and not await store.exists(url):  # a local listing has folders too
                return False
            return name in named or await _is_native(store, url)

        verdicts = await map_concurrently(candidates, is_checkpoint, MAX_CONCURRENT_OPENS)
        found = (name for name, verdict in zip(candidates, verdicts, strict=True) if verdict)
        return [store.sibling(location.url, name) for name in found]


async def _is_native(store: Store, url: str) -> bool:
    with suppress(NotFoundError, AccessError):
        async with store.open(url) as reader:
            head = bytearray(min(reader.source.size, len(layout.MAGIC)))
            await reader.read_into(memoryview(head), 0)
            return head == layout.MAGIC
    return False


def _natural_order(name: str) -> tuple[list[str | int], str]:
    parts = re.split(r"([0-9]+)", name)
    return [int(part) if number % 2 else part for number, part in enumerate(parts)], name
