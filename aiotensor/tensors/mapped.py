"""The `mmap` option: tensors over a private mapping of their file."""

import mmap
from collections.abc import Mapping

from aiotensor.drivers.file.driver import FileSource
from aiotensor.drivers.store import Reader
from aiotensor.pipeline.load.request import Part, ReadRequest, Target
from aiotensor.tensors import ops
from aiotensor.tensors.request import TensorRequest


def map_tensors(request: TensorRequest, readers: Mapping[str, Reader]) -> ReadRequest:
    """Leave in `request` only what has to be read after all. Gives what there is to verify."""
    sources = {n: r.source for n, r in readers.items() if isinstance(r.source, FileSource)}
    if len(sources) < len(readers) or not request.device.is_host:
        raise ValueError("mmap=True needs the path of a local file, and the CPU as its device")
    for source in sources.values():
        source.may_bypass_cache = False  # what is verified will be wanted again
    mappings: dict[str, memoryview] = {}
    taken = set()
    to_check, to_read, mapped = ReadRequest(), [], []
    for part in request.parts:
        extent, target = part.extent, part.target
        dtype, offset = ops.torch_dtype(target.dtype), extent.offset + part.start
        is_plain = target.takes_raw_bytes and part.nbytes and not (part.tile or extent.decoder)
        # Two tensors over the same pages would see each other's changes.
        if not is_plain or extent in taken or offset % dtype.itemsize:
            to_read.append(part)
            continue
        if extent.source not in mappings:
            source = sources[extent.source]
            mapping = mmap.mmap(source.fd, source.size, access=mmap.ACCESS_COPY)
            mappings[extent.source] = memoryview(mapping)
        memory = mappings[extent.source][offset : offset + part.nbytes]
        target.tensor = ops.over(memory, dtype).view(target.shape)
        mapped.append(target)
        taken.add(extent)
        if extent.is_checked:
            unheld = Target(target.name, target.dtype, target.dtype, target.shape, target.nbytes)
            to_check.parts.append(Part(unheld, extent, part.start, part.nbytes))
    request.parts, request.unfinished = to_read, mapped
    return to_check
