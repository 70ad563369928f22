"""The options that shape tensors, applied to those that a call wants."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from aiotensor.format import dtypes, limits, tree
from aiotensor.format.manifest import Extent, TensorEntry, TensorInfo, Tree
from aiotensor.format.view import Ranges
from aiotensor.pipeline.budget import allocate_pageable
from aiotensor.pipeline.load.request import ReadRequest, Target
from aiotensor.tensors import devices, frameworks, ops
from aiotensor.tensors.casting import DtypeRule
from aiotensor.tensors.devices import Device
from aiotensor.tensors.materialize import TorchMaterializer
from aiotensor.tensors.options import TensorOptions


class TensorRequest(ReadRequest):
    """The tensors of one load, get or stream."""

    def __init__(self, tensor_options: TensorOptions) -> None:
        super().__init__()
        self.device = devices.named(tensor_options.device, tensor_options.cuda_context)
        self.dtype_rule = DtypeRule(tensor_options.dtype)
        self.tree: Tree = None
        self.unfinished: list[Target] = []
        """Targets that got their tensors by other means than a transfer."""
        self._aliases: dict[Target, list[str]] = {}
        self.materializer = self._materializer = TorchMaterializer()
        self._framework = tensor_options.framework
        self._transform = tensor_options.transform
        self._shared: dict[object, Target] = {}
        self._results: dict[Target, dict[str, Any]] = {}
        self._consume: Callable[[str, torch.Tensor], None] | None = None
        self._extents: set[Extent] = set()
        self._unstored_nbytes = 0
        if self._framework == "numpy" and not self.device.is_host:
            raise ValueError("NumPy arrays can only be on the CPU")
        if self._transform or self._framework != "torch":
            self.finish = self._finish_all

    def set_consumer(self, consume: Callable[[str, torch.Tensor], None]) -> None:
        """Give each tensor to `consume` when it is done, in a worker, instead of keeping it."""
        self._consume, self.finish = consume, self._finish_all

    def add_tensor(
        self,
        name: str,
        entry: TensorEntry,
        ranges: Ranges | None = None,
        *,
        in_tree: bool = False,
        device: Device | None = None,
        dtype: str | None = None,
        is_shared: bool = True,
    ) -> Target:
        """Names that are tied get one target. In a tree, NumPy values stay what they were."""
        kind = entry.kind if in_tree else "tensor"
        if kind == "ndarray" and self._framework == "numpy":
            kind = "tensor"
        if kind != "tensor":
            device, dtype = devices.HOST, entry.dtype
        elif self._transform:
            dtype = entry.dtype
        device, dtype = device or self.device, dtype or self.dtype_rule.dtype_for(name, entry)
        if kind == "tensor" and self._framework != "torch":
            frameworks.check_dtype(self._framework, name, dtype)
        # Here and below, the usual tensor makes no container: thousands would start a collection.
        is_usual = ranges is None and dtype == entry.dtype and kind == "tensor"
        key = entry if is_usual else (entry, ranges, dtype, kind)
        if is_shared and (target := self._shared.get(key)):
            self._aliases.setdefault(target, []).append(name)
            return target
        target = self._shared[key] = self._target(name, entry, ranges, dtype, device)
        target.kind, target.applies_options = kind, True
        if device.is_meta:  # nothing to fetch
            target.nbytes = 0
        self.add(target, entry, ranges)
        return target

    def names_of(self, target: Target) -> list[str]:
        return [target.name, *self._aliases.get(target, ())]

    def add_unconverted(self, name: str, entry: TensorEntry) -> Target:
        """On the CPU, whatever the options."""
        target = self._target(name, entry, None, entry.dtype, devices.HOST)
        target.kind = entry.kind
        self.add(target, entry, None)
        return target

    def fill(
        self,
        name: str,
        entry: TensorEntry,
        ranges: Ranges | None,
        tensor: torch.Tensor,
        device: Device,
    ) -> Target:
        """Into a tensor of the caller's, which has the right shape."""
        target = self._target(name, entry, ranges, ops.dtype_name(tensor.dtype), device)
        target.tensor, target.is_user_tensor = ops.writable(tensor), True
        target.takes_raw_bytes &= tensor.is_contiguous()
        self.add(target, entry, ranges, is_strided=not tensor.is_contiguous())
        return target

    def _target(
        self, name: str, entry: TensorEntry, ranges: Ranges | None, dtype: str, device: Device
    ) -> Target:
        shape, nbytes = entry.shape, entry.nbytes
        if ranges is not None:
            shape = tuple(map(len, ranges))
            nbytes = math.prod(shape) * dtypes.ITEMSIZE[entry.dtype]
        if not device.is_meta:
            self._count_unstored(entry, nbytes)
        if device.allocator is not allocate_pageable:
            self._materializer.allocator = device.allocator
        is_plain = dtype == entry.dtype and device.is_host
        return Target(name, entry.dtype, dtype, shape, nbytes, device, is_plain)

    def _count_unstored(self, entry: TensorEntry, nbytes: int) -> None:
        """Meta tensors, broadcasts and overlapping views let a small file ask for much."""
        self._unstored_nbytes += nbytes
        for extent in [tile.extent for tile in entry.tiles] if entry.tiles else [entry.extent]:
            if extent not in self._extents:
                self._extents.add(extent)
                self._unstored_nbytes -= extent.decoder.nbytes if extent.decoder else extent.nbytes
        if self._unstored_nbytes > 0:
            what = "the size of the tensors stored without data of their own"
            limits.check(what, self._unstored_nbytes, limits.DATALESS_NBYTES)

    def take_results(self) -> Tree:
        """The tree, with tensors for its targets."""
        try:
            if self.finish:
                self.finish(self.unfinished)
            return tree.replace_leaves(self.tree, Target, self._result_by_name)
        finally:
            self.drop_tensors()

    def _result_by_name(self, name: str, target: Target) -> Any:
        return self.result(target, name)

    def result(self, target: Target, name: str) -> Any:
        if target in self._results:
            return self._results[target][name]
        if target.kind == "tensor":
            return target.tensor
        array = frameworks.to_numpy(target.tensor)
        return array[()] if target.kind == "npscalar" else array

    def release(self, target: Target) -> None:
        target.tensor = None
        self._results.pop(target, None)

    def drop_tensors(self) -> None:
        super().drop_tensors()
        self._results.clear()

    def _finish_all(self, targets: list[Target]) -> None:
        for target in targets:
            if target.kind == "tensor" and target.applies_options:
                target.device.compute(partial(self._finish, target))

    def _finish(self, target: Target) -> None:
        names, loaded, target.tensor = self.names_of(target), target.tensor, None
        if self._transform:
            # A transform may work in place, so tied names get copies, and stay tied if it allows.
            copies = [*(loaded.clone() for _ in names[1:]), loaded]
            done = [self.transformed(*pair) for pair in zip(names, copies, strict=True)]
            done[1:] = [done[0] if ops.equal(done[0], one) else one for one in done[1:]]
        else:
            done = [loaded] * len(names)
        if self._consume:
            for name, tensor in zip(names, done, strict=True):
                self._consume(name, tensor)
            return
        distinct = {id(tensor): tensor for tensor in done}
        converted = {key: frameworks.convert(t, self._framework) for key, t in distinct.items()}
        self._results[target] = {n: converted[id(t)] for n, t in zip(names, done, strict=True)}

    def transformed(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        assert self._transform
        answer = self._transform(name, frameworks.convert(tensor, self._framework))
        result = frameworks.as_torch(answer)
        if not isinstance(result, torch.Tensor):
            raise TypeError(f"transform gave {type(answer).__name__} for {name!r}, not a tensor")
        info = TensorInfo(ops.dtype_name(result.dtype), tuple(result.shape), result.nbytes)
        return result.to(ops.torch_dtype(self.dtype_rule.dtype_for(name, info)))
