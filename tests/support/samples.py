"""Seeded random tensors and models for tests."""

import math

import torch

from aiotensor.format.dtypes import ITEMSIZE

MIB = 1 << 20
NOT_IN_THIS_TORCH = {name for name in ITEMSIZE if not hasattr(torch, name)}
DTYPES = [getattr(torch, name) for name in ITEMSIZE if name not in NOT_IN_THIS_TORCH]
PACKED = getattr(torch, "float4_e2m1fn_x2", torch.uint8)  # older torch lacks it


def noise(shape, dtype=torch.uint8, seed=0):
    """Return a tensor of random bits, NaN patterns included. `shape` may be a single int."""
    shape = (shape,) if isinstance(shape, int) else shape
    nbytes = math.prod(shape) * dtype.itemsize
    if not nbytes:
        return torch.empty(shape, dtype=dtype)
    generator = torch.Generator().manual_seed(seed)
    words = torch.empty(nbytes // 8 + 1, dtype=torch.int64)
    bits = words.random_(-(2**63), None, generator=generator).view(torch.uint8)[:nbytes].clone()
    return (bits & 1 if dtype == torch.bool else bits).view(dtype).view(shape)


def model(seed=0):
    """Return 12 MiB of tensors, sized so that loads read some in place, some staged, some both."""
    sizes = {"embed": 9 * MIB + 100, "norm": 4096, "layers.0": 2 * MIB, "layers.1": MIB, "bias": 12}
    return {
        name: noise(nbytes // 4, torch.float32, seed * 10 + number)
        for number, (name, nbytes) in enumerate(sizes.items())
    }


def blocks(count, nbytes=MIB):
    """Return `count` different uint8 tensors of `nbytes` each."""
    return {f"block.{number}": noise(nbytes, seed=number) for number in range(count)}


def flipped(data, position, bit=0):
    """Return a copy of `data` with one bit flipped in the byte at `position`."""
    changed = bytearray(data)
    changed[position] ^= 1 << bit
    return bytes(changed)
