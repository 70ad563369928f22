"""Random trees of the values that checkpoints hold, and an exact comparison for them."""

import argparse
import pathlib
import struct
import types
from collections import Counter, OrderedDict, deque

import numpy
import torch

from tests.support.compare import assert_same

_NUMPY_DTYPES = [
    "?",
    "u1",
    ">i2",
    "i8",
    "f2",
    "f4",
    ">f8",
    "c8",
    "S3",
    "M8[ns]",
    "m8[2s]",
    "V5",
    "g",
]
_RECORD = numpy.dtype([("id", "i2"), ("box", "f4", (2,)), ("tag", [("text", "S2")])], align=True)


def random_tree(random, *, weights_only=False, storable=False, depth=0):
    """Return a tree that `torch.save` takes.

    With `weights_only`, `torch.load(weights_only=True)` takes it too. With `storable`, `save` does.
    """

    def children():
        options = {"weights_only": weights_only, "storable": storable, "depth": depth + 1}
        return [random_tree(random, **options) for _ in range(random.randrange(5))]

    def members():
        return [_hashable(random, weights_only) for _ in range(random.randrange(4))]

    def items():
        values = children()
        keys = [random.choice([n, f"k{n}", f"a.{n}"]) for n in range(len(values))]
        if not storable:
            keys = [random.choice([key, key, _hashable(random, weights_only)]) for key in keys]
        return dict(zip(keys, values, strict=True))

    def attributes():
        return {f"a{n}": child for n, child in enumerate(children())}

    branches = [children, lambda: tuple(children()), items, lambda: OrderedDict(items())]
    leaves = [
        lambda: _hashable(random, weights_only),
        lambda: _tensor(random),
        lambda: set(members()),
        lambda: Counter(members()),
        lambda: bytearray(random.randbytes(random.randrange(1, 4))),
    ]
    if not storable:
        leaves.append(lambda: _tensor_of_parts(random))
    if not weights_only:
        leaves += [lambda: _array(random)] * 2
        branches += [
            lambda: argparse.Namespace(**attributes()),
            lambda: types.SimpleNamespace(**attributes()),
            lambda: deque(children(), random.choice([None, 9])),
        ]
    return random.choice(branches if random.random() < 1 - depth / 4 else leaves)()


def _hashable(random, weights_only):
    values = [
        None,
        random.random() < 0.5,
        random.randrange(-9, 9) ** random.choice([1, 9, 99]),
        random.choice([0.25, -1e300, float("inf")]),
        random.choice(["", "é", "text"]),
        random.randbytes(random.randrange(1, 4)),
        complex(random.random(), -1),
        random.choice([torch.bfloat16, torch.int64, torch.float8_e4m3fn, torch.qint8]),
        random.choice([torch.device("cpu"), torch.device("cuda", 3), torch.device("meta")]),
        random.choice([torch.strided, torch.sparse_csr, torch.per_channel_affine]),
        torch.Size(range(random.randrange(3))),
        (random.randrange(3), "x", torch.float16),
    ]
    if not weights_only:
        values += [
            frozenset([random.randrange(3), "x"]),
            range(random.randrange(3), 9, 2),
            random.choice(
                [pathlib.Path("/a/b.c"), pathlib.PureWindowsPath("C:/x"), pathlib.Path()]
            ),
            random.choice([numpy.float32(0.1), numpy.bytes_(b"ab"), numpy.datetime64("2020-02")]),
            numpy.dtype(random.choice(["f4", "U2", "M8", object])),
        ]
    return random.choice(values)


def _tensor(random):
    dtype = random.choice([torch.float32, torch.bfloat16, torch.int64, torch.complex64])
    tensor = torch.tensor([random.randrange(99) for _ in range(12)]).to(dtype).view(3, 4)
    return random.choice([tensor, tensor.T, tensor[1:, ::2], tensor[0, 0], tensor[:0]])


def _tensor_of_parts(random):
    dense = torch.tensor([float(random.randrange(3)) for _ in range(16)]).view(4, 4)
    scales, zero_points = torch.tensor([0.5, 0.25, 1, 2]), torch.tensor([0, 1, 2, 3])
    makers = [
        dense.to_sparse,
        dense.to_sparse_csr,
        dense.to_sparse_csc,
        lambda: dense.to_sparse_bsr((2, 2)),
        lambda: torch.sparse_coo_tensor([[1, 1]], dense[:2], (3, 4), check_invariants=True),
        lambda: torch.quantize_per_tensor(dense, 0.1, 3, torch.qint8).T,
        lambda: torch.quantize_per_tensor(dense, 0.1, 3, torch.qint32),
        lambda: torch.quantize_per_tensor(dense[:3, :3], 0.5, 1, torch.quint4x2),
        lambda: torch.quantize_per_channel(dense, scales, zero_points, 1, torch.quint8),
        lambda: torch.quantize_per_channel(dense, scales, zero_points.float(), 0, torch.quint8),
        lambda: torch.nested.nested_tensor([dense, dense[:1]]),
    ]
    return random.choice(makers)()


def _array(random):
    dtype = numpy.dtype(random.choice(_NUMPY_DTYPES))
    if dtype.kind in "fb":
        array = numpy.array([random.randrange(9) for _ in range(6)], dtype).reshape(2, 3)
    else:
        array = numpy.frombuffer(random.randbytes(6 * dtype.itemsize), dtype).reshape(2, 3).copy()
    arrays = [
        *(array, array.T, array[:0], array[0, :1].reshape(()), array[0, 0]),
        numpy.array(["é", "text"]),
        numpy.array(["é", "text"], "T"),
        random.choice([numpy.str_("é"), numpy.str_(""), numpy.int64(3), numpy.bool_(True)]),
        numpy.array([[1, "a"], [None, {2: 0.5}]], object).T,
        numpy.ones(2, _RECORD),
    ]
    return arrays[random.randrange(len(arrays))]


def assert_same_values(found, expected, where="state"):
    """Like `assert_same`, for every type of `random_tree`."""
    assert type(found) is type(expected), (where, found, expected)
    match expected:
        case torch.Tensor():
            assert (found.layout, found.dtype) == (expected.layout, expected.dtype), where
            assert_same(_dense_parts(found), _dense_parts(expected), where)
        case numpy.ndarray() | numpy.generic():
            assert found.shape == expected.shape, where
            assert isinstance(found, numpy.generic) or found.flags.writeable, where
            if expected.dtype.kind in "OT":
                assert found.dtype == expected.dtype, where
                assert_same_values(found.tolist(), expected.tolist(), where)
            else:
                assert found.dtype.newbyteorder("=") == expected.dtype.newbyteorder("="), where
                assert repr(found.tolist()) == repr(expected.tolist()), where
        case dict():
            assert_same_values(list(found), list(expected), f"the keys of {where}")
            assert_same_values(list(found.values()), list(expected.values()), where)
        case set() | frozenset():
            assert found == expected, where
            assert Counter(map(type, found)) == Counter(map(type, expected)), where
        case list() | tuple() | deque():
            assert getattr(found, "maxlen", None) == getattr(expected, "maxlen", None), where
            for position, pair in enumerate(zip(found, expected, strict=True)):
                assert_same_values(*pair, f"{where}.{position}")
        case argparse.Namespace() | types.SimpleNamespace():
            assert_same_values(vars(found), vars(expected), where)
        case float():
            assert struct.pack("d", found) == struct.pack("d", expected), where
        case _:
            assert found == expected, where


def _dense_parts(tensor):
    if tensor.is_nested:
        return list(tensor.unbind())
    if tensor.is_quantized:
        return [str(tensor.qscheme()), tensor.int_repr(), tensor.dequantize()]
    if tensor.is_sparse:
        return [tensor.is_coalesced(), tensor._indices(), tensor.to_dense()]
    return tensor if tensor.layout == torch.strided else [tensor.values(), tensor.to_dense()]
