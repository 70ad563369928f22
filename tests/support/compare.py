import hashlib
import struct

import numpy
import torch


def raw(tensor):
    """The stored form of a tensor, by another route than the package's."""
    tensor = tensor.detach().resolve_conj().resolve_neg().cpu()
    if tensor.element_size() == 16:
        return tensor.clone().numpy().tobytes()
    integers = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
    return tensor.view(integers[tensor.element_size()]).clone().numpy().tobytes()


def sha256(tensor):
    return hashlib.sha256(raw(tensor)).hexdigest()


def assert_same(found, expected, where="state"):
    """Equal in type, order and every bit."""
    if isinstance(expected, torch.Tensor):
        assert type(found) is torch.Tensor, where
        assert (found.dtype, found.shape) == (expected.dtype, expected.shape), where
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
