"""Compares tensors and trees bit for bit, so that NaNs and signed zeros are checked too."""

import hashlib
import struct

import numpy
import torch


def raw(tensor):
    """Return the bytes that a file should store for `tensor`, computed without aiotensor."""
    tensor = tensor.detach().resolve_conj().resolve_neg().cpu()
    if tensor.element_size() == 16:  # complex128: no integer type is as wide
        return tensor.clone().numpy().tobytes()
    integers = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
    return tensor.view(integers[tensor.element_size()]).clone().numpy().tobytes()


def sha256(tensor):
    return hashlib.sha256(raw(tensor)).hexdigest()


def assert_same(found, expected, where="state"):
    """Assert that two trees have the same types, order and bits. A failure names `where`."""
    if isinstance(expected, torch.Tensor):
        assert type(found) is torch.Tensor, where
        assert (found.dtype, found.shape) == (expected.dtype, expected.shape), where
        # Compared outside the assert, so that pytest does not print or diff megabytes.
        is_equal = raw(found) == raw(expected)
        assert is_equal, where
        return
    assert type(found) is type(expected), where
    if isinstance(expected, dict):
        assert list(found) == list(expected), where
        for key in expected:
            assert_same(found[key], expected[key], f"{where}.{key}")
    elif isinstance(expected, list | tuple):
        assert len(found) == len(expected), where
        for position, pair in enumerate(zip(found, expected, strict=True)):
            assert_same(*pair, f"{where}.{position}")
    elif isinstance(expected, numpy.ndarray | numpy.generic):
        assert (found.dtype.name, found.shape) == (expected.dtype.name, expected.shape), where
        assert found.tobytes() == expected.astype(found.dtype).tobytes(), where
    elif isinstance(expected, float):
        assert struct.pack("d", found) == struct.pack("d", expected), where
    else:
        assert found == expected, where
