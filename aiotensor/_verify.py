"""`verify`."""

from dataclasses import dataclass

from aiotensor._options import URL, AnyClient, Select, StorageOptions, Verify
from aiotensor._reading import open_reading
from aiotensor._tracebacks import forgetful
from aiotensor.format import tree
from aiotensor.format.manifest import TensorEntry
from aiotensor.pipeline.progress import Progress, check_progress


@dataclass(frozen=True)
class VerifyReport:
    checked: list[str]
    unchecked: list[str]
    """Tensors for which the file has no checksums. They were not fetched."""


@forgetful
async def verify(
    url: URL,
    *,
    root: str | None = None,
    select: Select = None,
    verify: Verify = True,
    format: str | None = None,
    progress: Progress = None,
    client: AnyClient = None,
    storage_options: StorageOptions = None,
) -> VerifyReport:
    """Check a checkpoint against its checksums without making tensors, or raise `IntegrityError`.

    report = await aiotensor.verify("model.aiot")
    """
    if verify is False:
        raise ValueError("verify=False would leave nothing to do")
    check_progress(progress)
    async with open_reading(
        url, root=root, verify=verify, format=format, client=client, storage_options=storage_options
    ) as reading:
        catalog = reading.catalog

        def choose() -> tuple[list[tuple[str, TensorEntry]], VerifyReport]:
            # From the tree, which also has the tensors that share a flat name.
            named = tree.leaves(catalog.tree) if select is None else catalog.select(select).items()
            entries = [(name, leaf) for name, leaf in named if isinstance(leaf, TensorEntry)]
            checked = [pair for pair in entries if pair[1].extent.checksums is not None]
            unchecked = [name for name, entry in entries if entry.extent.checksums is None]
            return checked, VerifyReport([name for name, _ in checked], unchecked)

        checked, report = await reading.in_worker(choose)
        await reading.check(checked, progress)
        return report
