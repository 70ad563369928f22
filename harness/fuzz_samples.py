"""Small valid checkpoints for `fuzz` to damage, written by each format's own library."""

import argparse
import collections
import io
import pickle
import re
import struct
import tarfile
import tempfile
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy
import torch

import aiotensor

Files = dict[str, bytes]
"""The files of one checkpoint by name. The first is the one to open."""


def _written(write: Callable[[Path], object]) -> Files:
    with tempfile.TemporaryDirectory() as folder:
        write(Path(folder))
        paths = sorted(Path(folder).iterdir(), key=lambda p: ("metadata" not in p.name, p.name))
        return {path.name: path.read_bytes() for path in paths}


@contextmanager
def without_crcs() -> Iterator[None]:
    """Make `torch.save` leave out its CRCs, so that damage gets past them."""
    torch.serialization.set_crc32_options(False)
    try:
        yield
    finally:
        torch.serialization.set_crc32_options(True)


def coded_files() -> list[Files]:
    """Return a compressed .aiot file, and the delta of a delta of it."""

    def write(folder: Path, count: int) -> None:
        state, base = {"a": torch.arange(200, dtype=torch.int16), "b": torch.zeros(99)}, None
        for number in reversed(range(count)):  # the file to open comes first by name
            state["a"][number::40] += 1
            path = folder / f"{number}.aiot"
            aiotensor.sync.save(state, path, base=base, compress=True, files={"f": b"x"})
            base = path

    return [_written(lambda folder, count=count: write(folder, count)) for count in (1, 3)]


def gguf_files() -> list[Files]:
    import gguf

    def write(folder: Path, **options: Any) -> None:
        writer = gguf.GGUFWriter(folder / "m.gguf", "llama", **options)
        writer.add_uint32("general.alignment", 32)
        writer.add_float32("epsilon", 0.5)
        writer.add_array("tokens", ["a", "", "é"])
        writer.add_array("nested", [[1, 2], [3]])
        writer.add_tensor("matrix", numpy.ones((2, 3), "float16"))
        writer.add_tensor("empty", numpy.ones(0, "int32"))
        blocks = numpy.ones((2, 18), "uint8")
        writer.add_tensor("blocks", blocks, raw_dtype=gguf.GGMLQuantizationType.Q4_0)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()

    variants = ({}, {"endianess": gguf.GGUFEndian.BIG}, {"split_max_tensors": 2})
    return [_written(lambda folder, options=v: write(folder, **options)) for v in variants]


def dcp_folders() -> list[Files]:
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint import metadata
    from torch.distributed.checkpoint.filesystem import SerializationFormat

    def write(folder: Path, use_collectives: bool = True, **options: Any) -> None:
        matrix = torch.arange(6.0).reshape(2, 3)
        state = {"m": {"top": matrix, "bottom": matrix + 1}, "l": [matrix[:0], {"n": (1, matrix)}]}
        if not options:
            state["transposed"] = matrix.T
        writer = dcp.FileSystemWriter(folder, sync_files=False, **options)
        index = dcp.save(
            state, storage_writer=writer, no_dist=True, use_collectives=use_collectives
        )
        # Make the two matrices the chunks of one tensor, as if two ranks had saved them.
        corner, top = torch.Size([2, 0]), index.state_dict_metadata["m.top"]
        del index.state_dict_metadata["m.bottom"]
        if not options:
            top.size = torch.Size([4, 3])
            top.chunks.append(metadata.ChunkStorageMetadata(corner, matrix.shape))
            bottom = index.storage_data.pop(metadata.MetadataIndex("m.bottom", (0, 0)))
            index.storage_data[metadata.MetadataIndex("m.top", corner)] = bottom
        index.storage_meta = None  # it is random
        next(folder.glob("*metadata")).write_bytes(pickle.dumps(index))

    with without_crcs():
        unchecked = _written(write)
    return [
        _written(write),
        unchecked,
        _written(lambda folder: write(folder, use_collectives=False)),
        _written(lambda f: write(f, serialization_format=SerializationFormat.SAFETENSORS)),
    ]


def _states() -> list[Any]:
    matrix = torch.arange(6.0).reshape(2, 3)
    tensors = {
        "views": [matrix, matrix.T, matrix[1], matrix.expand(2, 2, 3)],
        "kinds": (torch.nn.Parameter(matrix), matrix.to(torch.uint16), matrix.to("meta")),
        "conjugate": torch.tensor([1 + 2j]).conj(),
    }
    odd_tensors = {
        "sparse": [matrix.to_sparse(), matrix.to_sparse_csr()],
        "quantized": torch.quantize_per_tensor(matrix, 0.5, 1, torch.qint8),
    }
    values = {
        1: {2.5, "a"},
        (1, "key"): collections.Counter("aab"),
        "torch": [torch.Size([2]), torch.float16, torch.device("cpu")],
        "plain": [None, b"bytes", bytearray(2), 1j, 1 << 70, Path("a")],
        "numpy": [numpy.float32(1), numpy.arange(3), numpy.array(["a"]), numpy.str_("b")],
        "object": argparse.Namespace(weight=matrix),
    }
    module = torch.nn.Sequential(torch.nn.BatchNorm1d(1))
    return [tensors, odd_tensors, values, module, module.state_dict()]


def _torch_saved(state: Any, **options: Any) -> Files:
    buffer = io.BytesIO()
    torch.save(state, buffer, **options)
    return {"m.pt": buffer.getvalue()}


def torch_pickles() -> list[Files]:
    return [_torch_saved(state, pickle_protocol=number) for state in _states() for number in (2, 4)]


def torch_archives() -> list[Files]:
    state = _states()[0]
    stored, deflated = _torch_saved(state), io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(stored["m.pt"])) as old, zipfile.ZipFile(deflated, "w") as new:
        for name in old.namelist():
            content = b"big" if name.endswith("byteorder") else old.read(name)
            new.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)
    with without_crcs():
        return [stored, {"m.pt": deflated.getvalue()}, _torch_saved(state)]


def torch_legacy_files() -> list[Files]:
    files = [_torch_saved(state, _use_new_zipfile_serialization=False) for state in _states()]
    return [{"m.pt": _with_fixed_keys(file["m.pt"])} for file in files]


def _with_fixed_keys(data: bytes) -> bytes:
    """Number the storages of a legacy file, whose keys are addresses that differ in each run."""
    keys = dict.fromkeys(re.findall(rb"X[\x08-\x0f]\0\0\0(\d{8,15})q", data))
    for number, key in enumerate(keys):
        data = data.replace(key, b"%0*d" % (len(key), number))
    return data


def torch_tar_files() -> list[Files]:
    """Return a file of torch 0.1's layout, which no current release writes."""

    def pickles(*values: Any) -> bytes:
        return b"".join(pickle.dumps(value, 2) for value in values)

    def geometry(shape: tuple[int, ...], strides: tuple[int, ...], offset: int) -> bytes:
        return struct.pack(f"<{2 * len(shape) + 2}q", len(shape), *shape, *strides, offset)

    members = {
        "sys_info": pickles({"protocol_version": 1000, "little_endian": True}),
        # {"a": persistent id "3", "b": persistent id "4"}
        "pickle": b"\x80\x02}(U\x01aU\x013QU\x01bU\x014Qu.",
        "tensors": pickles(2, (3, 1, torch.FloatTensor))
        + geometry((2, 3), (3, 1), 0)
        + pickles((4, 2, torch.FloatTensor))
        + geometry((2,), (2,), 1),
        "storages": pickles(1, (1, "cpu", torch.FloatStorage))
        + struct.pack("<q6f", 6, *range(6))
        + pickles([(2, 1, 2, 4)]),
    }
    return [{"m.pt": tar(members)}]


def tar(members: dict[str, bytes]) -> bytes:
    output = io.BytesIO()
    with tarfile.open(fileobj=output, mode="w", format=tarfile.PAX_FORMAT) as archive:
        for name, content in members.items():
            info = tarfile.TarInfo(name)
            info.size, info.mtime = len(content), 0.5  # a fraction needs a PAX header
            archive.addfile(info, io.BytesIO(content))
    return output.getvalue()


def untar(data: bytes) -> dict[str, bytes]:
    """Return the members of an archive, or nothing if it is damaged."""
    try:
        with tarfile.open(fileobj=io.BytesIO(data), mode="r:") as archive:
            return {info.name: archive.extractfile(info).read() for info in archive}
    except Exception:
        return {}
