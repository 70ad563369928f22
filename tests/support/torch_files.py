"""Writes files in the layouts of `torch.save`, including those of old versions."""

import io
import pickle
import struct
import tarfile
import types

import torch

from tests.support.compare import raw

_STORAGES = {torch.float32: torch.FloatStorage, torch.int64: torch.LongStorage}


def torch_saved(state, is_zip=True, **options):
    torch.save(state, file := io.BytesIO(), _use_new_zipfile_serialization=is_zip, **options)
    return file.getvalue()


class _Python2Pickler(pickle._Pickler):
    """Writes text and bytes alike, as Python 2's `str`."""

    def save(self, value, save_persistent_id=True):
        if type(value) not in (str, bytes):
            return super().save(value, save_persistent_id)
        data = value.encode() if isinstance(value, str) else value
        self.write(pickle.BINSTRING + len(data).to_bytes(4, "little") + data)


def python2_saved(state):
    module = types.ModuleType("python2_pickle")
    module.Pickler = _Python2Pickler
    module.dump = lambda value, file, protocol: _Python2Pickler(file, protocol).dump(value)
    return torch_saved(state, False, pickle_module=module)


def tar_members(state):
    """Return the members of the tar layout by name. A tensor at an offset gets a storage view."""
    tensors, storages, views = {}, {}, []

    class Pickler(pickle.Pickler):
        def persistent_id(self, value):
            if type(value) is torch.Tensor:
                return str(tensors.setdefault(id(value), (len(tensors), value))[0])

        def reducer_override(self, value):
            if type(value) is torch.nn.Parameter:  # data, grad, hooks, requires_grad, volatile
                return torch.nn.Parameter, (), (value.data, None, None, True, False)
            return NotImplemented

    Pickler(top := io.BytesIO(), 2).dump(state)
    records = _pickles(len(tensors))
    for key, tensor in tensors.values():
        whole = tensor.new_empty(0).set_(tensor.untyped_storage())
        storage_key, _ = storages.setdefault(whole.data_ptr(), (1000 + len(storages), whole))
        if offset := tensor.storage_offset():
            views.append((2000 + len(views), storage_key, 1, len(whole) - 1))
            storage_key, offset = views[-1][0], offset - 1
        numbers = (tensor.dim(), *tensor.shape, *tensor.stride(), offset)
        records += _pickles((key, storage_key, None)) + struct.pack(f"<{len(numbers)}q", *numbers)
    data = _pickles(len(storages))
    for key, whole in storages.values():
        data += _pickles((key, "cpu", _STORAGES[whole.dtype]))
        data += struct.pack("<q", len(whole)) + raw(whole)
    return {
        "sys_info": _pickles({"protocol_version": 1000, "little_endian": True}),
        "pickle": top.getvalue(),
        "tensors": records,
        "storages": data + _pickles(views),
    }


def tar_of(members):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w", format=tarfile.PAX_FORMAT) as tar:
        for name, data in members.items():
            header = tarfile.TarInfo(name)
            header.size, header.mtime = len(data), 0.5  # a fraction needs an extended header
            tar.addfile(header, io.BytesIO(data))
    return file.getvalue()


def tar_saved(state):
    return tar_of(tar_members(state))


def _pickles(*values):
    return b"".join(pickle.dumps(value, 2) for value in values)
