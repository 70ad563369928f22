"""Builds files as bytes, with any index that a test wants, valid or not."""

import io
import json
import struct

import blake3
import msgspec

import aiotensor

# A native file ends with a trailer, whose first two fields are the index's offset and length.
_TRAILER_NBYTES = 64


def saved(state, **options):
    """Return the bytes that `aiotensor.save` writes for `state`."""
    buffer = io.BytesIO()
    aiotensor.sync.save(state, buffer, **options)
    return buffer.getvalue()


def index_of(file):
    """Return the decoded index of a native file."""
    offset, nbytes = struct.unpack_from("<QQ", file, len(file) - _TRAILER_NBYTES)
    return msgspec.msgpack.decode(file[offset : offset + nbytes])


def with_index(file, packed=None, **members):
    """Return a copy of a native file with another index, and a correct hash of that index.

    The new index is the bytes `packed` if given, otherwise the old index updated with `members`.
    """
    (offset,) = struct.unpack_from("<Q", file, len(file) - _TRAILER_NBYTES)
    packed = packed or msgspec.msgpack.encode(index_of(file) | members)
    index_location = struct.pack("<QQQ", offset, len(packed), 0)
    return file[:offset] + packed + index_location + blake3.blake3(packed).digest() + file[:8]


def safetensors_file(header, data=b""):
    """Return a safetensors file. `header` is raw bytes, or a value to encode as JSON."""
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + data
