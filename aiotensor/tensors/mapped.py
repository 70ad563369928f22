"""The `mmap` option: builds tensors over a copy-on-write mapping of their file."""

import mmap
from collections.abc import Mapping

from aiotensor.drivers.file.driver import FileSource
from aiotensor.drivers.store import Reader
from aiotensor.pipeline.load.request import Part, ReadRequest, Target
from aiotensor.pipeline.reopening import ReopeningSource
from aiotensor.tensors import ops
from aiotensor.tensors.request import TensorRequest


def map_tensors(request: TensorRequest, readers: Mapping[str, Reader]) -> ReadRequest:
    """Map every tensor of `request` that the file holds exactly as it is wanted. Runs in a worker.

    The parts that still have to be read stay in `request`. Returns a second request, which
    verifies the mapped bytes and creates no tensors.
    """
    sources = {
        name: reader.source
        for name, reader in readers.items()
        if isinstance(reader.source, FileSource)
    }
    is_local = all(isinstance(r.source, FileSource | ReopeningSource) for r in readers.values())
    if not is_local or not request.device.is_host:
        raise ValueError("mmap=True needs the path of a local file, and the CPU as its device")
    for source in sources.values():
        # Verifying should fill the page cache, because the tensors will use the same pages.
        source.may_bypass_cache = False
    mappings: dict[str, memoryview] = {}
    # An extent is mapped once: two tensors over the same pages would see each other's changes.
    mapped_extents = set()
    mapped_targets, to_read, to_verify = [], [], ReadRequest()
    for part in request.parts:
        extent, target = part.extent, part.target
        dtype, offset = ops.torch_dtype(target.dtype), extent.offset + part.start
        is_verbatim = target.takes_raw_bytes and part.nbytes and not (part.tile or extent.decoder)
        # A mapping holds a descriptor, so a file that could not be kept open is read instead.
        is_mappable = (
            is_verbatim and extent.source in sources and not (extent.cipher or extent.coding)
        )
        if not is_mappable or extent in mapped_extents or offset % dtype.itemsize:
            to_read.append(part)
            continue
        if extent.source not in mappings:
            source = sources[extent.source]
            mapping = mmap.mmap(source.fd, source.size, access=mmap.ACCESS_COPY)
            mappings[extent.source] = memoryview(mapping)
        memory = mappings[extent.source][offset : offset + part.nbytes]
        target.tensor = ops.from_buffer(memory, dtype).view(target.shape)
        mapped_targets.append(target)
        mapped_extents.add(extent)
        if extent.is_checked:
            stand_in = Target(target.name, target.dtype, target.dtype, target.shape, target.nbytes)
            to_verify.parts.append(Part(stand_in, extent, part.start, part.nbytes))
    request.parts, request.mapped_targets = to_read, mapped_targets
    return to_verify
