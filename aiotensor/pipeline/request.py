"""The `device` and `dtype` options, applied to the tensors that a call wants."""

from collections.abc import Iterable
from typing import Any

import torch

from aiotensor.format import dtypes, limits
from aiotensor.format.manifest import TensorEntry, TensorInfo
from aiotensor.pipeline import places, tensors
from aiotensor.pipeline.caller import Caller
from aiotensor.pipeline.materialize import TorchMaterializer, result_of
from aiotensor.pipeline.plan import Batch, Target, plan


class Request:
    """The tensors of one load, get or stream. Made and filled in a worker."""

    def __init__(self, device: object, dtype: object, caller: Caller) -> None:
        self._place = places.named(device, caller)
        self._dtype = dtype if callable(dtype) else _cast_name(dtype)
        self._targets: dict[tuple[TensorEntry, str, bool], Target] = {}
        self.materializer = TorchMaterializer(self._place)

    def want(self, name: str, entry: TensorEntry, *, in_tree: bool = False) -> Target:
        """Names that are tied get one target. In a tree, NumPy values stay what they were."""
        on_host = in_tree and entry.kind != "tensor"
        dtype = entry.dtype if on_host else self._dtype_for(name, entry)
        key = (entry, dtype, on_host)
        if key not in self._targets:
            in_place = dtype == entry.dtype and (on_host or self._place.is_host)
            self._targets[key] = Target(name, entry, dtype, in_place, on_host)
        return self._targets[key]

    def _dtype_for(self, name: str, entry: TensorEntry) -> str:
        if callable(self._dtype):
            return _chosen_dtype(self._dtype(name, TensorInfo.of(entry)), name, entry)
        return self._dtype if self._dtype and entry.dtype in dtypes.CASTABLE else entry.dtype

    def plan(self, batch_nbytes: int) -> list[Batch]:
        targets: Iterable[Target] = self._targets.values()
        if self._place.device.type == "meta":
            for target in targets:
                if not target.on_host:  # nothing to fetch: plan it like an empty tensor
                    extent = target.entry.extent
                    nothing = type(extent)(extent.source, extent.offset, 0)
                    target.entry = TensorEntry(target.dtype, target.entry.shape, 0, nothing)
        dataless = sum(target.entry.nbytes for target in targets if target.entry.is_meta)
        limits.check(
            "the size of the tensors stored without data", dataless, limits.DATALESS_NBYTES
        )
        return plan(targets, batch_nbytes)

    def result(self, target: Target) -> Any:
        return result_of(target)

    def drop_tensors(self) -> None:
        for target in self._targets.values():
            target.tensor = None


def _cast_name(dtype: object) -> str | None:
    if dtype is None:
        return None
    name = _name_of(dtype)
    if name not in dtypes.CASTABLE:
        raise ValueError(f"dtype must be one of {sorted(dtypes.CASTABLE)}, not {name}")
    return name


def _name_of(dtype: object) -> str:
    if isinstance(dtype, torch.dtype):
        return tensors.dtype_name(dtype)
    if not isinstance(dtype, str):
        raise TypeError(f"a dtype must be a torch.dtype or its name, not {type(dtype).__name__}")
    if dtype not in dtypes.ITEMSIZE:
        raise ValueError(f"unknown dtype {dtype!r}")
    return dtype


def _chosen_dtype(choice: object, name: str, entry: TensorEntry) -> str:
    dtype = entry.dtype if choice is None else _name_of(choice)
    if dtype != entry.dtype:
        try:
            one = torch.zeros(dtypes.ITEMSIZE[entry.dtype], dtype=torch.uint8, device="cpu")
            one.view(tensors.torch_dtype(entry.dtype)).to(tensors.torch_dtype(dtype))
        except RuntimeError as error:
            raise ValueError(f"torch cannot cast {name!r} from {entry.dtype} to {dtype}") from error
    return dtype
