"""`verify`."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from aiotensor._keys import Keys
from aiotensor._opening import Opening
from aiotensor._options import (
    URL,
    AnyClient,
    Rename,
    Select,
    Slices,
    StorageOptions,
    Transform,
    Verify,
)
from aiotensor._reading import Reading
from aiotensor._tracebacks import forgetful
from aiotensor.format import tree
from aiotensor.format.manifest import TensorEntry
from aiotensor.pipeline.delivery import Delivery
from aiotensor.pipeline.progress import Progress
from aiotensor.pipeline.wanted import Target, Wanted

if TYPE_CHECKING:
    import torch

    from aiotensor.modules.comparing import Comparison


@dataclass(frozen=True)
class VerifyReport:
    checked: list[str]
    unchecked: list[str]
    """Tensors without checksums, and data that is in no tensor; with a module, its extra state."""


@forgetful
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
    delivery = Delivery(transform=transform, progress=progress)
    opening = Opening(root, verify, expect, key, format, u16_as_bfloat16, client, storage_options)
    async with opening.open(url) as reading:
        if module is None:
            return await _check(reading, select, progress)

        def compare() -> "Comparison":
            from aiotensor.modules.comparing import Comparison
            from aiotensor.modules.matching import match

            return Comparison(delivery, match(module, reading.catalog, select, slices, rename))

        comparison = await reading.prepare(compare)
        await reading.run(comparison, progress)
        return VerifyReport(*await reading.in_worker(comparison.conclude))


async def _check(reading: Reading, select: Select, progress: Progress) -> VerifyReport:
    catalog, report = reading.catalog, VerifyReport([], [])

    def want() -> Wanted:
        wanted, seen = Wanted(), set()
        # From the tree, which also has the tensors that share a flat name.
        named = tree.leaves(catalog.tree) if select is None else catalog.select(select).items()
        for name, entry in named:
            if isinstance(entry, TensorEntry):
                (report.checked if entry.extent.is_checked else report.unchecked).append(name)
                if entry.extent.is_checked and entry not in seen:
                    seen.add(entry)
                    target = Target(name, entry.dtype, entry.dtype, entry.shape, entry.nbytes)
                    wanted.add(target, entry, None)
        report.unchecked.extend(reading.opened.manifest.left_out if select is None else ())
        return wanted

    await reading.run(await reading.prepare(want), progress)
    return report
