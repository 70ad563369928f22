"""Reading the index of a *coded* file: one that is compressed, is a delta, or both.

Each chunk of such a file has an encoding and a stored size of its own. Its extents get *logical*
offsets, as if nothing were encoded, so that planning, verifying and materializing work as for any
file. Only fetching looks at `Extent.coding`, for where the stored chunks are.
"""

import itertools
from collections.abc import Sequence

from aiotensor.core.errors import FormatError, IntegrityError
from aiotensor.format import limits
from aiotensor.format.checksums import Checksums, count_chunks
from aiotensor.format.dtypes import ITEMSIZE
from aiotensor.format.manifest import ChunkTable, Cipher, Coding, Encoding, Extent, Manifest
from aiotensor.format.native import layout
from aiotensor.format.native.layout import Index
from aiotensor.format.parsing import check_relative

_ALIGNMENT = 64


def number_width(dtype: str) -> int:
    """Return the size of the numbers that the encodings see in a tensor of this dtype."""
    return ITEMSIZE[dtype] // (2 if dtype.startswith("complex") else 1)


def extents(
    index: Index,
    sizes: Sequence[tuple[str, int]],
    source: str,
    checksums: Checksums,
    cipher: Cipher | None,
    index_offset: int,
) -> list[Extent]:
    """Return an extent for each record, given its dtype and the size of its data in this file."""
    table = _chunk_table(index, len(checksums), cipher, index_offset)
    origins = index.origins or [None] * len(sizes)
    if len(origins) != len(sizes):
        raise FormatError("the index does not have one origin per tensor")
    # Otherwise a small delta could multiply its base without limit.
    if len(used := [origin for origin in origins if origin is not None]) != len(set(used)):
        raise FormatError("the index gives two tensors the same origin")
    if sum(count_chunks(nbytes, index.chunk_nbytes) for _, nbytes in sizes) != len(checksums):
        raise FormatError("the index does not have one checksum per chunk")
    result, offset, chunk = [], 0, 0
    for (dtype, nbytes), origin in zip(sizes, origins, strict=True):
        if not nbytes:
            result.append(Extent(source, offset, 0, checksums))
            continue
        coding = Coding(table, number_width(dtype), origin)
        result.append(
            Extent(source, offset, nbytes, checksums, index.chunk_nbytes, chunk, coding=coding)
        )
        for start in range(0, nbytes, index.chunk_nbytes):
            _check_chunk(index, chunk, min(index.chunk_nbytes, nbytes - start), origin)
            chunk += 1
        offset += nbytes + -nbytes % _ALIGNMENT
    return result


def _chunk_table(index: Index, count: int, cipher: Cipher | None, index_offset: int) -> ChunkTable:
    if not len(index.encodings) == len(index.sizes) == count:
        raise FormatError("the index does not have one encoding and one size per chunk")
    offsets = list(itertools.accumulate(index.sizes, initial=layout.HEADER.size))
    if offsets[-1] != index_offset:
        # An encrypted index has been authenticated, so the fault is in the data.
        raise (IntegrityError if cipher else FormatError)("the chunks do not add up to the data")
    return ChunkTable(index.encodings, offsets, cipher)


def _check_chunk(index: Index, chunk: int, nbytes: int, origin: int | None) -> None:
    size = index.sizes[chunk]
    is_delta = origin is not None and bool(index.bases)
    match index.encodings[chunk]:
        case Encoding.RAW:
            is_valid = size == nbytes
        case Encoding.COMPRESSED:
            is_valid = limits.min_compressed_nbytes(nbytes) <= size < nbytes
            is_valid &= layout.COMPRESSION_FEATURE in index.requires
        case Encoding.UNCHANGED:
            is_valid = is_delta and size == 0
        case Encoding.CHANGES:
            is_valid = is_delta and 0 < size < nbytes
        case _:
            is_valid = False
    if not is_valid:
        raise FormatError(f"the index gives chunk {chunk} an impossible encoding or size")


def check_bases(index: Index) -> None:
    if bool(index.bases) != (layout.DELTA_FEATURE in index.requires):
        raise FormatError("the index must list bases if, and only if, it is a delta")
    if index.bases and index.shards:
        raise FormatError("the index is a delta, and has shards")
    limits.check("the number of a delta's bases", len(index.bases), limits.BASES)
    for base in index.bases:
        check_relative(base.name)
        if "/" in base.name:
            raise FormatError(f"the base {base.name[:200]!r} is not in the delta's own folder")


def link(delta: Manifest, base_extents: Sequence[Extent | None]) -> None:
    """Point each extent of a delta at its origin. `base_extents` has one for each stored entry."""
    for entry in delta.stored_entries:
        extent = entry.extent
        if extent.coding and (origin := extent.coding.origin) is not None:
            base = base_extents[origin] if 0 <= origin < len(base_extents) else None
            if not base or (base.nbytes, base.chunk_nbytes) != (extent.nbytes, extent.chunk_nbytes):
                raise FormatError("the delta refers to a tensor that its base does not have")
            extent.coding.base = base
