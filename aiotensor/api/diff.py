"""`diff`, which compares two checkpoints, by their checksums where that is possible."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from contextlib import AsyncExitStack, aclosing
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from aiotensor.api.client import AnyClient, Client, open_session
from aiotensor.api.docstrings import with_option_docs
from aiotensor.api.options import URL, StorageOptions
from aiotensor.api.stream import Stream
from aiotensor.core.calls import public_call
from aiotensor.core.errors import WrongKeyError
from aiotensor.core.tasks import run_all
from aiotensor.format import tree
from aiotensor.format.checksums import count_chunks
from aiotensor.format.composite import Composite
from aiotensor.format.manifest import TensorEntry, Tree
from aiotensor.pipeline.keys import Keys, checked_keys
from aiotensor.pipeline.load.request import ReadRequest, Target
from aiotensor.pipeline.load.session import ReadSession
from aiotensor.pipeline.open_options import OpenOptions
from aiotensor.pipeline.skipped import warn_of
from aiotensor.tensors.options import TensorOptions

if TYPE_CHECKING:
    from aiotensor.tensors.request import TensorRequest

_FILE_PREFIX = "file:"


@dataclass(frozen=True)
class DiffReport:
    """The result of `diff`. Each attribute is a list of flat names.

    Attributes:
        equal: The tensors and other values that are the same, bit for bit, in both checkpoints.
        changed: Those that differ in their value, dtype or shape.
        added: Those that only the second checkpoint has.
        removed: Those that only the first checkpoint has.
    """

    equal: list[str]
    changed: list[str]
    added: list[str]
    removed: list[str]


@with_option_docs
@public_call
async def diff(
    a: URL,
    b: URL,
    *,
    root: str | None = None,
    key: Keys = None,
    client: AnyClient = None,
    storage_options: StorageOptions = None,
) -> DiffReport:
    """Compare the tensors and the other values of two checkpoints, in any formats.

    No data is fetched for a tensor that has checksums of the same kind in both, as in the .aiot and
    safetensors files that aiotensor wrote. Its stored bytes are then not verified. Other tensors
    are read, a few at a time. If both are .aiot files, their companion files are compared too,
    under the names "file:<name>". Metadata is not compared.

    Args:
        a: The first checkpoint: a local path, a URL or a binary file object.
        b: The second checkpoint.
        root: Compare only this subtree of both, such as "model".
        key: The key of either checkpoint, or a list with the keys of both. The other
            checkpoint need not be encrypted.
        storage_options: Settings for the store of both. For two stores, give a `Client`
            the settings of each.

    Returns:
        A `DiffReport`.

    Raises:
        AiotensorError: Reading failed. `load` lists the errors.
        TypeError, ValueError: An argument is wrong.

    Example:
        await aiotensor.save({"a": torch.ones(2), "b": torch.ones(2)}, "old.aiot")
        await aiotensor.save({"a": torch.ones(2), "b": torch.zeros(2)}, "new.aiot")
        report = await aiotensor.diff("old.aiot", "new.aiot")
        assert (report.equal, report.changed) == (["a"], ["b"])
    """
    options = OpenOptions(root, True, None, key, None, False, allows_plaintext=True)
    async with AsyncExitStack() as stack:
        client = client or await stack.enter_async_context(Client())
        first = await stack.enter_async_context(open_session(a, options, client, storage_options))
        second = await stack.enter_async_context(open_session(b, options, client, storage_options))
        manifests = first.opened.manifest, second.opened.manifest
        if checked_keys(key) and not any(manifest.is_encrypted for manifest in manifests):
            raise WrongKeyError("a key was given, but neither file is encrypted")
        with_files = not root and all(manifest.format == "aiot" for manifest in manifests)
        old = await first.run_in_worker(_values_by_name, first, with_files)
        new = await second.run_in_worker(_values_by_name, second, with_files)
        changed, pairs = await first.run_in_worker(_compare_descriptions, old, new)
        changed |= await _compare_tensors(first, second, pairs)
    return DiffReport(
        equal=[name for name in old if name in new and name not in changed],
        changed=[name for name in old if name in changed],
        added=[name for name in new if name not in old],
        removed=[name for name in old if name not in new],
    )


@dataclass(frozen=True, slots=True)
class _Pair:
    """Two tensors with one name, dtype and shape."""

    name: str
    old: TensorEntry
    new: TensorEntry


def _values_by_name(session: ReadSession, with_files: bool) -> dict[str, list[Tree]]:
    """Return the leaves that have each flat name. There can be several."""
    warn_of(session.catalog.left_out())
    values = defaultdict(list)
    for name, leaf in tree.leaves(session.catalog.tree):
        values[name].append(leaf)
    for name, entry in session.opened.manifest.files.items() if with_files else ():
        values[_FILE_PREFIX + name].append(entry)
    return dict(values)


def _compare_descriptions(
    old: dict[str, list[Tree]], new: dict[str, list[Tree]]
) -> tuple[set[str], list[_Pair]]:
    """Return the names that the indexes show to have changed, and the tensors left to compare."""
    changed, pairs = set(), []
    for name in (name for name in old if name in new):
        if _description(old[name]) != _description(new[name]):
            changed.add(name)
            continue
        for before, after in zip(old[name], new[name], strict=True):
            if isinstance(before, TensorEntry) and before.nbytes:
                pairs.append(_Pair(name, before, after))
    return changed, pairs


def _description(node: Tree) -> object:
    """Return a value that is equal for two nodes that can differ only in their tensors' data."""
    if isinstance(node, TensorEntry):
        return TensorEntry, node.dtype, node.shape
    if isinstance(node, Composite):
        parts: Any = _description(node.parts)
        if node.type in ("set", "frozenset"):  # the order of the items has no meaning
            parts = sorted(repr(_description(item)) for item in node.parts["items"])
        return node.type, parts
    if isinstance(node, dict):
        return type(node), [(_description(k), _description(v)) for k, v in node.items()]
    if isinstance(node, list | tuple):
        return type(node), list(map(_description, node))
    return type(node), node.hex() if isinstance(node, float) else node  # NaN and -0.0


async def _compare_tensors(first: ReadSession, second: ReadSession, pairs: list[_Pair]) -> set[str]:
    """Return the names of the pairs whose bytes differ."""
    old, new = await run_all(
        [
            _checksums_of(first, [pair.old for pair in pairs]),
            _checksums_of(second, [pair.new for pair in pairs]),
        ]
    )
    changed, undecided = set(), []
    for pair, before, after in zip(pairs, old, new, strict=True):
        if not before or not after or before[0] != after[0]:
            undecided.append(pair)
        elif before != after:
            changed.add(pair.name)
    return changed | await _compare_data(first, second, undecided)


async def _checksums_of(
    session: ReadSession, entries: Sequence[TensorEntry]
) -> list[tuple[object, bytes] | None]:
    """Return each tensor's checksums, after what they were taken of, or None if it has none."""
    request = ReadRequest()

    def add_targets() -> None:
        for entry in entries:
            request.add(
                Target("", entry.dtype, entry.dtype, entry.shape, entry.nbytes), entry, None
            )

    await session.run_in_worker(add_targets)
    if session.opened.manifest.shards:  # the checksums are in the shards' own indexes
        await session.resolve_extents(request)
    return await session.run_in_worker(_checksums_in, request)


def _checksums_in(request: ReadRequest) -> list[tuple[object, bytes] | None]:
    parts = defaultdict(list)
    for part in request.parts:
        parts[part.target].append(part)
    results: list[tuple[object, bytes] | None] = []
    for target in request.targets:
        layout = []
        digests: list[bytes] = []
        for part in parts[target]:
            extent = part.extent
            if extent.checksums is None or not 0 < part.nbytes == extent.nbytes or extent.decoder:
                results.append(None)
                break
            count = count_chunks(extent.nbytes, extent.chunk_nbytes)
            tile = part.tile and (part.tile.corner, part.tile.view.shape)
            layout.append((extent.checksums.algorithm.name, extent.chunk_nbytes, tile))
            digests += map(
                extent.checksums.expected, range(extent.first_chunk, extent.first_chunk + count)
            )
        else:
            results.append((layout, b"".join(digests)))
    return results


async def _compare_data(first: ReadSession, second: ReadSession, pairs: list[_Pair]) -> set[str]:
    changed: set[str] = set()
    if not pairs:
        return changed
    old = _stream(first, [(pair.name, pair.old) for pair in pairs])
    new = _stream(second, [(pair.name, pair.new) for pair in pairs])
    async with aclosing(old), aclosing(new):
        for pair in pairs:
            (_, before), (_, after) = await run_all([old.__anext__(), new.__anext__()])
            if not await first.run_in_worker(_have_equal_bits, before, after):
                changed.add(pair.name)
    return changed


def _stream(session: ReadSession, entries: list[tuple[str, TensorEntry]]) -> Stream:
    build = partial(_build_request, TensorOptions(), entries)
    return Stream(session, build, None, session.resources.budget.limit // 4, in_given_order=True)


def _build_request(options: TensorOptions, entries: list[tuple[str, TensorEntry]]) -> TensorRequest:
    request = options.new_request()
    for name, entry in entries:
        request.add_tensor(name, entry, is_shared=False)
    return request


def _have_equal_bits(before: Any, after: Any) -> bool:
    from aiotensor.tensors import ops  # the streams have already imported torch

    return ops.bitwise_equal(before, after)
