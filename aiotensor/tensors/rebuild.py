"""Creating the value that a `Composite` describes, once its parts have been loaded."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from aiotensor.core.errors import LimitError
from aiotensor.core.warnings import warn
from aiotensor.format import plain_values
from aiotensor.format.composite import Composite, Opaque
from aiotensor.format.manifest import Placeholder
from aiotensor.format.plain_values import Parts, counts, expect
from aiotensor.format.pytorch.tensors import packed_count
from aiotensor.tensors import frameworks
from aiotensor.tensors.openmp import single_threaded

# The dtype in which each quantized dtype is stored, and how many values one element of it holds.
_QUANTIZED = {
    torch.qint8: (torch.int8, 1),
    torch.quint8: (torch.uint8, 1),
    torch.qint32: (torch.int32, 1),
    torch.quint4x2: (torch.uint8, 2),
    torch.quint2x4: (torch.uint8, 4),
}


def rebuild(name: str, node: Composite, parts: dict[Any, Any]) -> Any:
    """Return the value for `node`, whose flat name is `name`, made from its loaded `parts`.

    A value that cannot be created becomes a placeholder, so that the rest of the tree still loads.
    """
    if isinstance(node, Opaque):
        return Placeholder(node.type, parts)
    try:
        return _BUILDERS[node.type](parts)
    except LimitError:
        raise
    except (*plain_values.MALFORMED, RuntimeError) as error:
        warn(
            f"{name[:200]!r} is a {node.type} that cannot be created ({str(error)[:200]!r}), so it "
            "loads as a Placeholder, whose contents are its parts"
        )
        return Placeholder(node.type, parts)


def _constant(kind: type[Any], parts: Parts) -> Any:
    # `getattr` would import a submodule of torch, if the file names one.
    return expect(kind, vars(torch).get(parts["name"]))


def _mapping(parts: Parts) -> dict[Any, Any]:
    plain_values.check_collisions(parts["keys"])
    mapping: dict[Any, Any] = parts["empty"]
    for key, value in zip(parts["keys"], parts["values"], strict=True):
        mapping[key] = value
    return mapping


def _sparse(parts: Parts) -> torch.Tensor:
    values, shape = frameworks.to_torch(parts["values"]), counts(parts["shape"])
    # With an index out of range, later operations would reach outside the tensor's memory.
    check = not values.is_meta
    if parts["layout"] == torch.sparse_coo:
        return torch.sparse_coo_tensor(
            parts["indices"],
            values,
            shape,
            device=values.device,
            is_coalesced=parts["is_coalesced"],
            check_invariants=check,
        )
    return torch.sparse_compressed_tensor(
        parts["compressed_indices"],
        parts["plain_indices"],
        values,
        shape,
        layout=parts["layout"],
        device=values.device,
        check_invariants=check,
    )


def _quantized(parts: Parts) -> torch.Tensor:
    data, shape, dtype = parts["data"], counts(parts["shape"]), parts["dtype"]
    stored_dtype, per_element = _QUANTIZED[dtype]
    if data.dtype != stored_dtype or data.numel() != packed_count(shape, per_element):
        raise ValueError("the data does not fit the shape")
    # torch has no public way to create a quantized tensor from integers that are quantized already.
    if "axis" in parts:
        scales, zero_points, axis = parts["scales"], parts["zero_points"], parts["axis"]
        if isinstance(scales, list):  # as torch 1.3 wrote them
            scales = torch.tensor(scales, dtype=torch.float64, device=data.device)
            zero_points = torch.tensor(zero_points, device=data.device)
        if axis < 0 or not scales.shape == zero_points.shape == (shape[axis],):
            raise ValueError("there is not one scale for each channel")
        tensor = torch._empty_per_channel_affine_quantized(
            shape,
            scales=scales,
            zero_points=zero_points,
            axis=axis,
            dtype=dtype,
            device=data.device,
        )
    else:
        tensor = torch._empty_affine_quantized(
            shape,
            scale=parts["scale"],
            zero_point=parts["zero_point"],
            dtype=dtype,
            device=data.device,
        )
    with single_threaded():
        data.new_empty(0).set_(tensor.untyped_storage()).copy_(data.reshape(-1))
    return tensor


def _nested(parts: Parts) -> torch.Tensor:
    buffer = frameworks.to_torch(parts["buffer"])
    views = zip(*(parts[key].tolist() for key in ("sizes", "strides", "offsets")), strict=True)
    tensors = [
        buffer.as_strided(size, strides, buffer.storage_offset() + offset)
        for size, strides, offset in views
    ]
    if sum(tensor.numel() for tensor in tensors) > buffer.numel():
        raise ValueError("its tensors are larger than their buffer")
    with single_threaded():
        return torch.nested.nested_tensor(tensors, dtype=buffer.dtype, device=buffer.device)


_BUILDERS: dict[str, Callable[[Parts], object]] = {
    **plain_values.BUILDERS,
    "torch.dtype": partial(_constant, torch.dtype),
    "torch.layout": partial(_constant, torch.layout),
    "torch.qscheme": partial(_constant, torch.qscheme),
    "torch.device": lambda parts: torch.device(expect(str, parts["name"])),
    "torch.Size": lambda parts: torch.Size([expect(int, item) for item in parts["items"]]),
    "mapping": _mapping,
    "torch.sparse": _sparse,
    "torch.quantized": _quantized,
    "torch.nested": _nested,
}
