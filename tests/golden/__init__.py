"""Files that released versions wrote. They are never regenerated."""

from collections import OrderedDict
from pathlib import Path

import numpy
import torch

FOLDER = Path(__file__).parent
FILES = {"config.json": b'{"layers": 2}', "empty": b"", "sub/é.bin": bytes(range(256))}


def _counting(dtype, *shape):
    nbytes = torch.Size(shape).numel() * dtype.itemsize
    return (torch.arange(nbytes) % 251).to(torch.uint8).view(dtype).view(shape)


def weights():
    names = "float64 int64 complex64 float32 bfloat16 float16 uint16 float8_e4m3fn int8"
    state = {name: _counting(getattr(torch, name), 2, 3) for name in names.split()}
    return state | {"bool": torch.tensor([True, False]), "empty": torch.empty(3, 0)}


def checkpoint():
    tied = _counting(torch.float32, 40, 10)
    model = OrderedDict(weights() | {"embed": tied, "head": tied})
    model._metadata = {"": {"version": 1}}
    return {
        "model": model,
        "wide": [_counting(torch.complex128, 2), _counting(torch.complex32, 2), torch.tensor(7)],
        "optimizer": {0: {"betas": (0.9, 0.999)}, 1: None},
        "plain": [True, -(2**80), float("inf"), "é", b"\xff"],
        "numpy": [numpy.arange(4, dtype="uint32"), numpy.float32(0.5)],
        "meta": torch.zeros(2, 2),
    }
