"""`verify`, which checks a checkpoint against its checksums, or a module against a checkpoint."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from aiotensor.api.client import AnyClient, open_session
from aiotensor.api.docstrings import with_option_docs
from aiotensor.api.load_into import select_for_module
from aiotensor.api.options import URL, StorageOptions, Transform
from aiotensor.core.calls import public_call
from aiotensor.format import tree
from aiotensor.format.manifest import TensorEntry
from aiotensor.pipeline.keys import Keys, Trust
from aiotensor.pipeline.load.request import ReadRequest, Target
from aiotensor.pipeline.load.session import ReadSession
from aiotensor.pipeline.open_options import OpenOptions, Verify
from aiotensor.pipeline.progress import Progress
from aiotensor.pipeline.selection import Catalog, Rename, Select, Selection, Slices
from aiotensor.tensors.options import TensorOptions

if TYPE_CHECKING:
    import torch

    from aiotensor.modules.comparing import CompareRequest


@dataclass(frozen=True)
class VerifyReport:
    """The result of `verify`.

    Attributes:
        checked: The names of the tensors that passed the check.
        unchecked: The names of tensors that have no checksums, and of data in the file that
            belongs to no tensor. With a module, the names of its extra state and of buffers
            that are still on the meta device.
        files: The names of the companion files that passed the check. Only those of an .aiot
            file have checksums. They are left out with `module`, `root` or `select`.
        signer: The fingerprint of the key that has signed the checkpoint, or None if it is not
            signed. Only `trust` makes sure that it is a key of yours.
    """

    checked: list[str]
    unchecked: list[str]
    files: list[str] = field(default_factory=list)
    signer: str | None = None


@with_option_docs
@public_call
async def verify(
    url: URL,
    *,
    module: torch.nn.Module | None = None,
    root: str | None = None,
    select: Select = None,
    slices: Slices = None,
    rename: Rename = None,
    transform: Transform = None,
    verify: Verify = True,
    expect: str | None = None,
    trust: Trust = None,
    key: Keys = None,
    format: str | None = None,
    u16_as_bfloat16: bool = False,
    progress: Progress = None,
    client: AnyClient = None,
    storage_options: StorageOptions = None,
) -> VerifyReport:
    """Check a checkpoint against its checksums, without keeping any tensors.

    A file that has no checksums passes, unless `verify="required"`. The report lists its tensors as
    unchecked. `slices`, `rename`, `transform` and `verify=False` are allowed only with `module`.

    Args:
        module: If given, also check that this module holds, bit for bit, what `load_into`
            would put there with the same options. The module's load hooks are not run, so the
            checkpoint must have the names and values of the module's state dict.

    Returns:
        A `VerifyReport` of the names that were checked and the names that could not be.

    Raises:
        MismatchError: The module differs from the checkpoint.
        NotFoundError: Nothing is stored at the URL.
        AccessError: The store refused the credentials.
        TransportError: The store failed or was out of reach, after any retries.
        SourceChangedError: The checkpoint was replaced while it was being read.
        FormatError: The object is not a checkpoint that this release can read.
        IntegrityError: The bytes are damaged, or fail `expect`, `trust` or `verify="required"`.
        WrongKeyError: None of the keys opens the checkpoint.
        TypeError, ValueError: An argument is wrong.

    Example:
        model = torch.nn.Linear(8, 4)
        await aiotensor.save(model, "model.aiot")
        report = await aiotensor.verify("model.aiot", module=model)
        assert not report.unchecked
    """
    has_module_options = any(option is not None for option in (slices, rename, transform))
    if module is None and (verify is False or has_module_options):
        raise ValueError("verify=False, slices, rename and transform make sense only with a module")
    tensor_options = TensorOptions(transform=transform, progress=progress)
    open_options = OpenOptions(root, verify, expect, key, format, u16_as_bfloat16, trust)
    selection, wanted = select_for_module(select, slices, rename)
    async with open_session(url, open_options, client, storage_options, wanted) as session:
        if module is None:
            is_whole = select is None and not root
            if is_whole:  # this includes a shard that no tensor refers to
                await session.open_shards()
                await session.link_bases()
            request, report = await session.run_in_worker(
                _checksum_request, session, selection.select
            )
            for name, entry in session.opened.manifest.files.items() if is_whole else ():
                request.add(Target.of_file(name, entry), entry, None)
                report.files.append(name)
            await session.plan(request)
            await session.transfer(request, progress)
            return report
        run = tensor_options.cuda_context.run
        comparison = await session.run_in_worker(
            run, _comparison_request, module, session.catalog, selection, root, tensor_options
        )
        await session.plan(comparison)
        await session.transfer(comparison, progress)
        checked, unchecked = await session.run_in_worker(run, comparison.report)
        return VerifyReport(checked, unchecked, signer=session.opened.manifest.signer)


def _checksum_request(session: ReadSession, select: Select) -> tuple[ReadRequest, VerifyReport]:
    """Return a request that only checks bytes, and the report for when it succeeds."""
    catalog = session.catalog
    request = ReadRequest()
    report = VerifyReport(checked=[], unchecked=[], signer=session.opened.manifest.signer)
    requested: set[TensorEntry] = set()  # tied names share an entry, which is read once
    # Without `select`, walk the tree, because it also has the tensors that share a flat name.
    leaves = tree.leaves(catalog.tree) if select is None else catalog.select(select).items()
    for name, entry in leaves:
        if not isinstance(entry, TensorEntry):
            continue
        if not entry.extent.is_checked:
            report.unchecked.append(name)
            continue
        report.checked.append(name)
        if entry not in requested:
            requested.add(entry)
            target = Target(name, entry.dtype, entry.dtype, entry.shape, entry.nbytes)
            request.add(target, entry, None)
    if select is None:
        report.unchecked.extend(session.opened.manifest.omitted)
        report.unchecked.extend(name for group in catalog.left_out() for name in group.names)
    return request, report


def _comparison_request(
    module: torch.nn.Module,
    catalog: Catalog,
    selection: Selection,
    root: str | None,
    options: TensorOptions,
) -> CompareRequest:
    from aiotensor.modules.comparing import CompareRequest  # imports torch, so only in a worker
    from aiotensor.modules.matching import match_module

    return CompareRequest(options, match_module(module, catalog, selection, root, delegating=False))
