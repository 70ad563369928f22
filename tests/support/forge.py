"""Files with any header that a test wants."""

import io
import json
import struct

import blake3
import msgspec

import aiotensor


def saved(state, **options):
    buffer = io.BytesIO()
    aiotensor.sync.save(state, buffer, **options)
    return buffer.getvalue()


def index_of(file):
    offset, nbytes = struct.unpack_from("<QQ", file, len(file) - 64)
    return msgspec.msgpack.decode(file[offset : offset + nbytes])


def with_index(file, packed=None, **members):
    """The same native file with another index, correctly hashed."""
    (offset,) = struct.unpack_from("<Q", file, len(file) - 64)
    packed = packed or msgspec.msgpack.encode(index_of(file) | members)
    places = struct.pack("<QQQ", offset, len(packed), 0)
    return file[:offset] + packed + places + blake3.blake3(packed).digest() + file[:8]


def safetensors_file(header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + data
