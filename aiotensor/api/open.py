"""`open` and `Checkpoint`, which list a checkpoint's tensors and read them on demand."""

from __future__ import annotations

import copy
from collections.abc import (
    AsyncIterator,
    Callable,
    Coroutine,
    Generator,
    Iterator,
    KeysView,
    Mapping,
)
from contextlib import AbstractAsyncContextManager
from functools import partial, wraps
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, ParamSpec, Self

from aiotensor.api.client import AnyClient, open_session
from aiotensor.api.display import Table
from aiotensor.api.docstrings import with_option_docs
from aiotensor.api.load import build_request
from aiotensor.api.options import URL, DeviceLike, DType, Framework, StorageOptions, Transform
from aiotensor.api.stream import Stream
from aiotensor.core.calls import public_call, public_context_manager
from aiotensor.core.checks import check_flags
from aiotensor.core.kept_open import KeptOpen
from aiotensor.core.urls import redact
from aiotensor.format.manifest import TensorEntry, TensorInfo
from aiotensor.format.view import Ranges
from aiotensor.pipeline.companions import CompanionFiles
from aiotensor.pipeline.keys import Keys, Trust
from aiotensor.pipeline.load.session import ReadSession
from aiotensor.pipeline.open_options import OpenOptions, Verify
from aiotensor.pipeline.progress import Progress
from aiotensor.pipeline.selection import (
    Catalog,
    Index,
    Rename,
    Select,
    Selection,
    Selector,
    Slices,
    did_you_mean,
    ranges_for,
)
from aiotensor.pipeline.skipped import warn_of
from aiotensor.tensors.options import TensorOptions

if TYPE_CHECKING:
    from aiotensor.tensors.request import TensorRequest

_P = ParamSpec("_P")


class Checkpoint:
    """An open checkpoint, from `open`.

    All reads see the version of the checkpoint that was opened, and they may run concurrently.
    Reads are possible until the checkpoint is closed, which the end of its `with` block does.

    `checkpoint[name]` is `checkpoint.get(name)`, but raises `KeyError` for an unknown name. `in`,
    `len` and iteration go by the names of the tensors. `repr` and notebooks show them as a table.
    """

    def __init__(
        self, session: ReadSession, tensors: dict[str, TensorInfo], files: CompanionFiles
    ) -> None:
        self._session = session
        self._files = files
        self._manifest = session.opened.manifest
        self._tensors = MappingProxyType(tensors)
        self._kept_open: KeptOpen[Checkpoint] | None = None  # None if a `with` block keeps it open

    async def __aenter__(self) -> Self:
        self._session.check_open()
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()

    @public_call
    async def aclose(self) -> None:
        """Stop the reads that are running, and release the files, connections and threads.

        Closing again does nothing. `tensors` and `metadata` can still be read afterwards. Inside
        `async with aiotensor.open(...)`, the release waits for the end of the block.
        """
        await (self._kept_open or self._session).aclose()

    def __getitem__(self, name: str) -> Coroutine[Any, Any, Any]:
        self._check_name(name)
        return self.get(name)

    def _check_name(self, name: str) -> None:
        if not isinstance(name, str):
            raise TypeError(f"name must be a string, not {type(name).__name__}")
        if name not in self._tensors:
            raise KeyError(f"no tensor is named {name!r}{did_you_mean(name, self._tensors)}")

    def __contains__(self, name: object) -> bool:
        return name in self._tensors

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)

    def __bool__(self) -> bool:
        return True  # `if checkpoint:` asks whether there is one, even if it has no tensors

    def keys(self) -> KeysView[str]:
        """Return the flat names of the tensors."""
        return self._tensors.keys()

    def __repr__(self) -> str:
        return self._table().as_text()

    def _repr_html_(self) -> str:
        return self._table().as_html()

    def _table(self) -> Table:
        url = redact(self._session.opened.url)
        return Table(f"Checkpoint {url} ({self.format})", self._tensors)

    @property
    def tensors(self) -> Mapping[str, TensorInfo]:
        """The dtype, shape and size of every tensor, as `{flat name: TensorInfo}`."""
        return self._tensors

    @property
    def files(self) -> dict[str, int]:
        """The size in bytes of each companion file, such as a config, as `{name: size}`.

        An .aiot file holds its companion files. For other formats they are the files beside the
        weights, except hidden files and other weights. If the search for those failed, this raises
        the store's error.
        """
        return self._files.sizes

    @property
    def metadata(self) -> dict[str, str]:
        """A copy of the strings that were saved with the checkpoint.

        A value that the file stores as another type is given as JSON text: see `metadata_types`.
        """
        return dict(self._manifest.metadata)

    @property
    def metadata_types(self) -> dict[str, str]:
        """The stored type of each `metadata` value that is not a string, by key.

        Examples are `"uint32"` and `"array[string]"`. Only GGUF files have such values.
        """
        return dict(self._manifest.metadata_types)

    @property
    def format(self) -> str:
        """The name of the file format, such as "aiot" or "safetensors"."""
        return self._manifest.format

    @property
    def digest(self) -> str | None:
        """The hash of an .aiot file's index, as `"blake3:<hex>"`, or None for other formats.

        The index includes the checksums of the tensors.
        """
        return self._manifest.digest

    @property
    def signer(self) -> str | None:
        """The fingerprint of the key that has signed the checkpoint, as `"sha256:<hex>"`, or None.

        The signature has been checked. Anyone can sign, so pass `trust` to accept only your keys.
        """
        return self._manifest.signer

    @property
    def bases(self) -> list[str]:
        """The names of the files that a delta is built on, nearest first. Empty for any other."""
        return [base.name for base in self._manifest.bases]

    @with_option_docs
    @public_call
    async def get(
        self,
        name: str,
        *,
        index: Index = None,
        device: DeviceLike = "cpu",
        transform: Transform = None,
        dtype: DType = None,
        framework: Framework = "torch",
        progress: Progress = None,
    ) -> Any:
        """Read and verify one tensor, or a slice of it.

        Args:
            name: The exact flat name of the tensor, as in `tensors`.
            index: The part to read: a slice or a tuple of slices, with positive steps and at
                most one `...`. Only the chunks needed are fetched. None reads the whole tensor.

        Returns:
            A new tensor, which belongs to the caller.

        Raises:
            IntegrityError: The bytes are damaged.
            SourceChangedError: The version that was opened is no longer in the store.
            TransportError: The store failed or was out of reach, after any retries.
            TypeError, ValueError: An argument is wrong, the checkpoint has no such tensor, or
                the checkpoint is closed.

        Example:
            await aiotensor.save({"weight": torch.ones(4, 8)}, "model.aiot")
            async with aiotensor.open("model.aiot") as checkpoint:
                rows = await checkpoint.get("weight", index=slice(0, 2))
            assert rows.shape == (2, 8)
        """
        if not isinstance(name, str):
            raise TypeError(f"name must be a string, not {type(name).__name__}")
        tensor_options = TensorOptions(
            device=device, dtype=dtype, framework=framework, transform=transform, progress=progress
        )
        entry = self._session.catalog.entry(name)
        ranges = ranges_for(name, entry.shape, index)
        session = self._session
        request = await session.run_in_worker(
            _single_tensor_request, tensor_options, name, entry, ranges
        )
        await session.plan(request, preallocate=True)
        await session.transfer(request, progress)
        return (await session.run_in_worker(request.take_results))[name]

    @public_call
    async def read_file(self, name: str) -> bytes:
        """Read one companion file.

        In an .aiot checkpoint the file is verified and decrypted like a tensor. A file beside the
        weights of another format has no checksum, and can be read even if `files` lacks it.

        Args:
            name: The file's name, as in `files`.

        Returns:
            The content of the file.

        Raises:
            NotFoundError: There is no such file.
            FormatError: The name, or a link with that name, leads out of the folder.
            IntegrityError: The bytes are damaged.
            SourceChangedError: The file has changed since the checkpoint was opened.
            TransportError: The store failed or was out of reach, after any retries.
            TypeError, ValueError: The name is not a string, or the checkpoint is closed.

        Example:
            await aiotensor.save({}, "model.aiot", files={"config.json": b"{}"})
            async with aiotensor.open("model.aiot") as checkpoint:
                assert await checkpoint.read_file("config.json") == b"{}"
        """
        return await self._files.read(name)

    @with_option_docs
    def stream(
        self,
        *,
        select: Select = None,
        slices: Slices = None,
        rename: Rename = None,
        device: DeviceLike = "cpu",
        transform: Transform = None,
        dtype: DType = None,
        framework: Framework = "torch",
        progress: Progress = None,
    ) -> Stream:
        """Iterate over the tensors in file order, without holding all of them in memory.

        The stream reads ahead by at most half of the client's budget, or by one tensor if that is
        larger. The transfer starts with the first iteration. It stops when the stream is closed or
        dropped, or when the checkpoint is closed.

        Yields:
            `(name, tensor)` pairs. Each tensor is verified, and belongs to the caller.

        Raises:
            IntegrityError: The bytes are damaged.
            SourceChangedError: The version that was opened is no longer in the store.
            TransportError: The store failed or was out of reach, after any retries.
            TypeError, ValueError: An argument is wrong, the checkpoint is closed, or an earlier
                error or cancellation has closed the stream.

        Example:
            await aiotensor.save(torch.nn.Linear(8, 4), "model.aiot")
            async with aiotensor.open("model.aiot") as checkpoint:
                async for name, tensor in checkpoint.stream():
                    print(name, tensor.shape)
        """
        tensor_options = TensorOptions(
            device=device, dtype=dtype, framework=framework, transform=transform, progress=progress
        )
        session = self._session
        selection = Selection(select, slices, rename, flat=True)
        build = partial(build_request, session.catalog, selection, tensor_options)
        return Stream(session, build, progress, session.resources.budget.limit // 2, owner=self)


class _Opening(AbstractAsyncContextManager[Checkpoint]):
    """The result of `open`, which is either entered or awaited."""

    def __init__(self, context: AbstractAsyncContextManager[Checkpoint]) -> None:
        self._context = context
        self._is_used = False

    def _use(self) -> AbstractAsyncContextManager[Checkpoint]:
        if self._is_used:
            raise RuntimeError("the result of open can be entered or awaited only once")
        self._is_used = True
        return self._context

    # These two are not coroutines, whose frames would keep the keys in an exception's traceback.
    def __aenter__(self) -> Coroutine[Any, Any, Checkpoint]:
        return self._use().__aenter__()

    def __aexit__(self, *exc_info: Any) -> Coroutine[Any, Any, bool | None]:
        return self._context.__aexit__(*exc_info)

    def __await__(self) -> Generator[Any, None, Checkpoint]:
        return _keep_open(self._use()).__await__()

    def __repr__(self) -> str:
        return "<aiotensor.open(...), to use with `await` or `async with`>"


@public_call
async def _keep_open(context: AbstractAsyncContextManager[Checkpoint]) -> Checkpoint:
    kept_open = KeptOpen(context)
    # The context refers to the checkpoint that it yields, so only a copy can ever be dropped.
    checkpoint = copy.copy(await kept_open.__aenter__())
    checkpoint._kept_open = kept_open
    kept_open.close_with(checkpoint)
    return checkpoint


def _also_awaitable(
    function: Callable[_P, AbstractAsyncContextManager[Checkpoint]],
) -> Callable[_P, _Opening]:
    @wraps(function)
    def call(*args: _P.args, **kwargs: _P.kwargs) -> _Opening:
        return _Opening(function(*args, **kwargs))

    return call


def _list_tensors(catalog: Catalog) -> dict[str, TensorInfo]:
    """Return the value of `Checkpoint.tensors`, and warn of what the file has besides."""
    warn_of(catalog.left_out(Selector(None, ())))
    return {name: TensorInfo.of(entry) for name, entry in catalog.entries.items()}


def _single_tensor_request(
    options: TensorOptions, name: str, entry: TensorEntry, ranges: Ranges | None
) -> TensorRequest:
    request = options.new_request()
    request.tree = {name: request.add_tensor(name, entry, ranges)}
    return request


@with_option_docs
@_also_awaitable
@public_context_manager
async def open(
    url: URL,
    *,
    root: str | None = None,
    verify: Verify = True,
    expect: str | None = None,
    trust: Trust = None,
    key: Keys = None,
    format: str | None = None,
    u16_as_bfloat16: bool = False,
    files: bool = True,
    client: AnyClient = None,
    storage_options: StorageOptions = None,
) -> AsyncIterator[Checkpoint]:
    """Open a checkpoint, to list its tensors or to read some of them.

    Use it as a context manager, or await it to keep the checkpoint open, as in a notebook. Such a
    checkpoint stays open until it is closed or dropped. Opening reads no tensor data, and does not
    import torch. Closing stops any transfers that are still in flight.

    Args:
        files: If false, do not search the folder for companion files, which saves a few
            requests. An .aiot file needs no search, so it is not affected.

    Yields:
        A `Checkpoint`.

    Raises:
        NotFoundError: Nothing is stored at the URL.
        AccessError: The store refused the credentials.
        TransportError: The store failed or was out of reach, after any retries.
        SourceChangedError: The checkpoint was replaced while it was being read.
        FormatError: The object is not a checkpoint that this release can read.
        IntegrityError: The bytes are damaged, or fail `expect`, `trust` or `verify="required"`.
        WrongKeyError: None of the keys opens the checkpoint.
        TypeError, ValueError: An argument is wrong.

    Example:
        await aiotensor.save(torch.nn.Linear(8, 4), "model.aiot")
        async with aiotensor.open("model.aiot") as checkpoint:
            print(checkpoint.tensors["weight"].shape)
            bias = await checkpoint.get("bias")

        checkpoint = await aiotensor.open("model.aiot")
        weight = await checkpoint["weight"]
        await checkpoint.aclose()
    """
    check_flags(files=files)
    open_options = OpenOptions(root, verify, expect, key, format, u16_as_bfloat16, trust)
    async with open_session(url, open_options, client, storage_options) as session:
        if session.opened.store.is_local:
            # An open file stays readable if a later save prunes it, and opening costs no request.
            await session.open_shards()
        tensors = await session.run_in_worker(_list_tensors, session.catalog)
        companion_files = CompanionFiles(session)
        if files:
            await companion_files.find()
        yield Checkpoint(session, tensors, companion_files)
