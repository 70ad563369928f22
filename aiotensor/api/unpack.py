"""`unpack`, which writes a checkpoint's companion files to a local folder."""

from __future__ import annotations

import os
from collections.abc import Iterable
from contextlib import AsyncExitStack
from pathlib import Path

from aiotensor.api.client import AnyClient, Client, locate, open_session
from aiotensor.api.docstrings import with_option_docs
from aiotensor.api.options import URL, StorageOptions
from aiotensor.core.calls import public_call
from aiotensor.core.checks import check_flags
from aiotensor.core.errors import FormatError, error_context
from aiotensor.core.urls import scheme_of
from aiotensor.core.warnings import warn
from aiotensor.drivers.file.driver import local_path
from aiotensor.pipeline.companions import CompanionFiles
from aiotensor.pipeline.keys import Keys, Trust
from aiotensor.pipeline.open_options import OpenOptions, Verify
from aiotensor.pipeline.save.companions import FilesBeside
from aiotensor.pipeline.wanted import Wanted


@with_option_docs
@public_call
async def unpack(
    url: URL,
    folder: str | os.PathLike[str],
    *,
    overwrite: bool = True,
    verify: Verify = True,
    expect: str | None = None,
    trust: Trust = None,
    key: Keys = None,
    client: AnyClient = None,
    storage_options: StorageOptions = None,
) -> list[str]:
    """Write a checkpoint's companion files, such as its config and tokenizer, to a local folder.

    No weights are fetched. All the files are read and verified before the first is written, and
    each is replaced in one step. The files of an encrypted checkpoint are written as plaintext.

    Args:
        url: The checkpoint to read: a local path, a URL such as `s3://bucket/model.aiot`,
            or a binary file object.
        folder: The local folder to write to. It is created if necessary, and its other
            files are left alone.
        overwrite: If false, raise `AlreadyExistsError` rather than replace a file.
        key: The key of an encrypted checkpoint: 32 bytes or their 64 hexadecimal digits,
            a `Passphrase`, a `KeyProvider`, or a list of candidates.

    Returns:
        The names of the files, relative to `folder`.

    Raises:
        FormatError: A name, or a link in `folder`, leads out of the folder.
        AiotensorError: Reading or writing failed. `load` and `save` list the errors.
        TypeError, ValueError: An argument is wrong.

    Example:
        files = {"config.json": b'{"layers": 1}'}
        await aiotensor.save(torch.nn.Linear(8, 4), "model.aiot", files=files)
        assert await aiotensor.unpack("model.aiot", "model") == ["config.json"]
    """
    check_flags(overwrite=overwrite)
    folder = os.fsdecode(folder)
    if not folder or scheme_of(folder) not in (None, "file"):
        raise ValueError("unpack needs the path of a local folder")
    folder = os.path.join(local_path(folder), "")
    open_options = OpenOptions(None, verify, expect, key, None, False, trust)
    async with AsyncExitStack() as stack:
        client = client or await stack.enter_async_context(Client())
        no_tensors = Wanted(lambda name: False)
        async with open_session(url, open_options, client, storage_options, no_tensors) as session:
            files = await CompanionFiles(session).read_all()
            opened = session.opened
        if not files:
            warn("the checkpoint has no companion files; a conversion with files=True adds them")
        location = await stack.enter_async_context(locate(folder, client, None))
        own = [opened.file_name, *opened.readers, *opened.manifest.shards]
        is_file = opened.store.has_folders and scheme_of(opened.url) in (None, "file")
        own_paths = [opened.store.sibling(opened.url, name) for name in own if name and is_file]
        with error_context(folder):
            await location.resources.workers.run(_check_targets, folder, files, own_paths)
        output = FilesBeside(location, files, overwrite=overwrite, durable=True)
        await output.check()
        await output.write()
        return list(files)


def _check_targets(folder: str, names: Iterable[str], checkpoint_paths: list[str]) -> None:
    """Raise if writing a file would change something outside the folder, or the checkpoint."""
    root = Path(os.path.realpath(folder))
    protected = set(map(os.path.realpath, checkpoint_paths))
    for name in names:
        target = os.path.realpath(root / name)
        if not Path(target).is_relative_to(root):
            raise FormatError(f"{name!r} would be written through a link that leaves the folder")
        if target in protected:
            raise FormatError(f"the file {name!r} would replace the checkpoint; use another folder")
