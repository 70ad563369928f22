"""`verify`."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from aiotensor.api.client import AnyClient, open_session
from aiotensor.api.options import URL, StorageOptions, Transform
from aiotensor.core.tracebacks import clears_frames
from aiotensor.format import tree
from aiotensor.format.manifest import TensorEntry
from aiotensor.pipeline.keys import Keys
from aiotensor.pipeline.load.request import ReadRequest, Target
from aiotensor.pipeline.load.session import ReadSession
from aiotensor.pipeline.open import OpenOptions, Verify
from aiotensor.pipeline.progress import Progress
from aiotensor.pipeline.selection import Catalog, Rename, Select, Selection, Slices
from aiotensor.tensors.options import TensorOptions

if TYPE_CHECKING:
    import torch

    from aiotensor.modules.comparing import Comparison


@dataclass(frozen=True)
class VerifyReport:
    checked: list[str]
    unchecked: list[str]
    """Tensors without checksums, and data that is in no tensor; with a module, its extra state."""


@clears_frames
async def verify(
    url: URL,
    *,
    module: "torch.nn.Module | None" = None,
    root: str | None = None,
    select: Select = None,
    slices: Slices = None,
    rename: Rename = None,
    transform: Transform = None,
    verify: Verify = True,
    expect: str | None = None,
    key: Keys = None,
    format: str | None = None,
    u16_as_bfloat16: bool = False,
    progress: Progress = None,
    client: AnyClient = None,
    storage_options: StorageOptions = None,
) -> VerifyReport:
    """Check a checkpoint against its checksums without keeping tensors, or raise `IntegrityError`.

    With a `module`, also raise `MismatchError` unless it holds what `load_into` would put there.

        report = await aiotensor.verify("model.aiot")
    """
    if module is None and (
        verify is False or any(o is not None for o in (slices, rename, transform))
    ):
        raise ValueError("verify=False, slices, rename and transform make sense only with a module")
    tensor_options = TensorOptions(transform=transform, progress=progress)
    open_options = OpenOptions(root, verify, expect, key, format, u16_as_bfloat16)
    async with open_session(url, open_options, client, storage_options) as session:
        if module is None:
            request, report = await session.run_in_worker(_checksum_request, session, select)
            await session.plan(request)
            await session.transfer(request, progress)
            return report
        selection = Selection(select, slices, rename)
        comparison = await session.run_in_worker(
            _comparison_request, module, session.catalog, selection, tensor_options
        )
        await session.plan(comparison)
        await session.transfer(comparison, progress)
        return VerifyReport(*await session.run_in_worker(comparison.conclude))


def _checksum_request(session: ReadSession, select: Select) -> tuple[ReadRequest, VerifyReport]:
    """A request that only checks bytes, and the report to return if it succeeds."""
    catalog, request, report, seen = session.catalog, ReadRequest(), VerifyReport([], []), set()
    # From the tree, which also has the tensors that share a flat name.
    named = tree.leaves(catalog.tree) if select is None else catalog.select(select).items()
    for name, entry in named:
        if isinstance(entry, TensorEntry):
            (report.checked if entry.extent.is_checked else report.unchecked).append(name)
            if entry.extent.is_checked and entry not in seen:
                seen.add(entry)
                target = Target(name, entry.dtype, entry.dtype, entry.shape, entry.nbytes)
                request.add(target, entry, None)
    report.unchecked.extend(session.opened.manifest.omitted if select is None else ())
    return request, report


def _comparison_request(
    module: "torch.nn.Module", catalog: Catalog, selection: Selection, options: TensorOptions
) -> "Comparison":
    from aiotensor.modules.comparing import Comparison  # imports torch, so only in a worker
    from aiotensor.modules.matching import match

    return Comparison(options, match(module, catalog, selection))
