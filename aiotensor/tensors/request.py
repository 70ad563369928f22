"""Lists the tensors that one call wants, and applies the call's `TensorOptions` to them.

A request goes through three steps. The call adds a target for each tensor. The pipeline fills the
targets, and passes each completed one to `finish` if the options call for more work. The call then
collects the results.
"""

import math
from collections.abc import Callable
from typing import Any

import torch

from aiotensor.format import dtypes, limits, torchao, tree
from aiotensor.format.composite import Composite
from aiotensor.format.manifest import Extent, TensorEntry, TensorInfo, Tree
from aiotensor.format.view import Ranges
from aiotensor.pipeline.budget import allocate_pageable
from aiotensor.pipeline.load.request import ReadRequest, Target
from aiotensor.tensors import allocation, devices, frameworks, ops, quantized
from aiotensor.tensors.casting import DtypeRule
from aiotensor.tensors.devices import Device
from aiotensor.tensors.materialize import TorchMaterializer
from aiotensor.tensors.openmp import single_threaded
from aiotensor.tensors.options import TensorOptions
from aiotensor.tensors.rebuild import rebuild


class _QuantizedTarget(Target, eq=False, gc=False, kw_only=True):
    """A quantized weight. The pipeline fills its parts, and `result` then puts them together."""

    description: str
    parts: dict[str, Target]


class TensorRequest(ReadRequest):
    """The tensors of one load, get or stream. It is created and filled in a worker."""

    def __init__(self, tensor_options: TensorOptions) -> None:
        super().__init__()
        self.device = devices.resolve_device(tensor_options.device, tensor_options.cuda_context)
        self._cuda_context = tensor_options.cuda_context
        self._result_devices = devices.DeviceCache(self._cuda_context)
        self._dtype_rule = DtypeRule(tensor_options.dtype)
        self.tree: Tree = None
        """What `take_results` returns, with a `Target` in place of each tensor. Set by the call."""
        self.mapped_targets: list[Target] = []
        """The targets that `mmap` filled. No transfer finishes them, so `take_results` does."""
        self.materializer = self._materializer = TorchMaterializer(tensor_options)
        self._framework = tensor_options.framework
        self._transform = tensor_options.transform
        self._consume: Callable[[str, torch.Tensor], None] | None = None
        self._shared_targets: dict[object, Target] = {}
        self._tied_names: dict[Target, list[str]] = {}
        """The other names of each target that has more than one."""
        self._finished: dict[Target, dict[str, Any]] = {}
        """The transformed or converted tensor for each name of a target."""
        self._quantized: list[Target] = []
        self._counted_extents: set[Extent] = set()
        self._dataless_nbytes = 0
        if self._framework == "numpy" and not self.device.is_host:
            raise ValueError("NumPy arrays can only be on the CPU")
        if self._transform or self._framework != "torch":
            self.finish = self._finish_all

    def set_consumer(self, consume: Callable[[str, torch.Tensor], None]) -> None:
        """Pass each completed tensor to `consume`, in a worker, instead of keeping it."""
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
        """Add a target for a new tensor that the call's options apply to.

        Args:
            name: The flat name, for `transform`, `dtype` and error messages.
            entry: The stored tensor.
            ranges: The indices to read in each dimension, or None for the whole tensor.
            in_tree: True if the result keeps the saved tree. A value that was saved as a NumPy
                array or scalar is then returned as one.
            device: Overrides the `device` option.
            dtype: Overrides the `dtype` option.
            is_shared: True to reuse an earlier target for the same tensor, so that tied names
                stay tied.
        """
        if isinstance(entry, quantized.QuantizedEntry):
            if ranges is not None or self._transform:
                raise ValueError(
                    f"{name!r} is a quantized weight, so slices and transform cannot apply to it; "
                    "leave it out with select"
                )
            return self._add_quantized(name, entry, device or self.device, is_shared)
        kind = entry.kind if in_tree else "tensor"
        if kind == "ndarray" and self._framework == "numpy":
            kind = "tensor"
        if entry.kind == "part":
            dtype = dtype or entry.dtype
        if kind in ("ndarray", "npscalar"):
            device, dtype = devices.HOST, entry.dtype
        elif self._transform:  # it sees the stored dtype, and the cast comes after it
            dtype = entry.dtype
        device = device or self.device
        dtype = dtype or self._dtype_rule.dtype_for(name, entry)
        if kind == "tensor" and self._framework != "torch":
            frameworks.check_dtype(self._framework, name, dtype)
        # The usual tensor needs neither a tuple for its key nor a list for its names. Thousands of
        # new containers would trigger the garbage collector.
        is_usual = ranges is None and dtype == entry.dtype and kind == "tensor"
        key = entry if is_usual else (entry, ranges, dtype, kind)
        if is_shared and (target := self._shared_targets.get(key)):
            self._tied_names.setdefault(target, []).append(name)
            return target
        target = self._shared_targets[key] = self._new_target(name, entry, ranges, dtype, device)
        target.kind, target.applies_options = kind, True
        if device.is_meta:  # nothing to fetch
            target.nbytes = 0
        self.add(target, entry, ranges)
        return target

    def add_unconverted(self, name: str, entry: TensorEntry) -> Target:
        """Add a target that ignores the call's options: it is on the CPU, in its stored dtype."""
        if isinstance(entry, quantized.QuantizedEntry):
            return self._add_quantized(name, entry, devices.HOST, is_shared=False)
        return self._add_as_stored(name, entry, devices.HOST)

    def _add_as_stored(self, name: str, entry: TensorEntry, device: Device) -> Target:
        target = self._new_target(name, entry, None, entry.dtype, device)
        target.kind = entry.kind
        if device.is_meta:  # nothing to fetch
            target.nbytes = 0
        self.add(target, entry, None)
        return target

    def _add_quantized(
        self, name: str, entry: quantized.QuantizedEntry, device: Device, is_shared: bool
    ) -> Target:
        if not is_shared or entry not in self._shared_targets:
            parts = {
                part: self._add_as_stored(torchao.part_key(name, part), stored, device)
                for part, stored in entry.parts.items()
            }
            self._shared_targets[entry] = _QuantizedTarget(
                *(name, entry.dtype, entry.dtype, entry.shape, entry.nbytes),
                description=entry.description,
                parts=parts,
            )
            self._quantized.append(self._shared_targets[entry])
        return self._shared_targets[entry]

    def add_user_tensor(
        self,
        name: str,
        entry: TensorEntry,
        ranges: Ranges | None,
        tensor: torch.Tensor,
        device: Device,
    ) -> Target:
        """Add a target that fills the caller's `tensor` in place, in that tensor's dtype.

        `tensor` must already have the right shape, and `device` must be the device that it is on.
        """
        target = self._new_target(name, entry, ranges, ops.dtype_name(tensor.dtype), device)
        target.tensor, target.is_user_tensor = ops.writable_alias(tensor), True
        target.takes_raw_bytes &= tensor.is_contiguous()
        self.add(target, entry, ranges, is_strided=not tensor.is_contiguous())
        return target

    def _new_target(
        self, name: str, entry: TensorEntry, ranges: Ranges | None, dtype: str, device: Device
    ) -> Target:
        shape, nbytes = entry.shape, entry.nbytes
        if ranges is not None:
            shape = tuple(map(len, ranges))
            nbytes = math.prod(shape) * dtypes.ITEMSIZE[entry.dtype]
        if not device.is_meta:
            self._check_dataless_limit(entry, nbytes)
        if device.allocator is not allocate_pageable:  # one GPU target pins all staging buffers
            self._materializer.allocator = device.allocator
        takes_raw_bytes = dtype == entry.dtype and device.is_host
        return Target(name, entry.dtype, dtype, shape, nbytes, device, takes_raw_bytes)

    def _check_dataless_limit(self, entry: TensorEntry, nbytes: int) -> None:
        """Limit how far the tensors of a request may exceed the stored bytes that they come from.

        Without a limit, a small file could demand any amount of memory through meta tensors,
        broadcasts or overlapping views.
        """
        self._dataless_nbytes += nbytes
        extents = [tile.extent for tile in entry.tiles] if entry.tiles else [entry.extent]
        for extent in extents:
            if extent not in self._counted_extents:
                self._counted_extents.add(extent)
                self._dataless_nbytes -= extent.decoder.nbytes if extent.decoder else extent.nbytes
        if self._dataless_nbytes > 0:
            what = "the size of the tensors stored without data of their own"
            limits.check(what, self._dataless_nbytes, limits.DATALESS_NBYTES)

    def names_of(self, target: Target) -> list[str]:
        """Return every name that was added for `target`. Tied tensors have several."""
        return [target.name, *self._tied_names.get(target, ())]

    def take_results(self) -> Tree:
        """Return `tree` with a result in place of each target, and drop the request's tensors."""
        try:
            if self.finish:
                self.finish(self.mapped_targets)
            return self.resolve(self.tree)
        finally:
            self.drop_tensors()

    def resolve(self, structure: Tree) -> Any:
        """Return the value for a tree of completed targets and `Composite` nodes."""
        return tree.replace_leaves(structure, Target, self._leaf_result, self._rebuild)

    def _rebuild(self, name: str, node: Composite, parts: dict[Any, Any]) -> Any:
        if not node.is_tensor:
            return rebuild(name, node, parts)
        built = []
        self.device.compute(lambda: built.append(rebuild(name, node, parts)))
        return built.pop()

    def _leaf_result(self, name: str, target: Target) -> Any:
        """`result`, with its arguments in the order that `tree.replace_leaves` passes them."""
        return self.result(target, name)

    def result(self, target: Target, name: str) -> Any:
        """Return the value that the caller receives for one name of a completed target."""
        if isinstance(target, _QuantizedTarget) and target.tensor is None:
            parts = {part: filled.tensor for part, filled in target.parts.items()}
            target.tensor = quantized.assemble(name, target.description, parts)
        if target in self._finished:
            return self._finished[target][name]
        if target.kind in ("tensor", "part"):
            return target.tensor
        array = frameworks.to_numpy(target.tensor)
        return array[()] if target.kind == "npscalar" else array

    def release(self, target: Target) -> None:
        """Drop the request's references to the tensors of one target."""
        target.tensor = None
        self._finished.pop(target, None)

    def drop_tensors(self) -> None:
        super().drop_tensors()
        for target in self._quantized:
            target.tensor = None
        self._finished.clear()

    def _finish_all(self, targets: list[Target]) -> None:
        for target in targets:
            if target.kind == "tensor" and target.applies_options:
                self._cuda_context.run(self._finish, target, gpu=target.device.gpu)

    def _finish(self, target: Target) -> None:
        """Transform a filled target, then pass it to the consumer or convert it and keep it."""
        names = self.names_of(target)
        loaded, target.tensor = target.tensor, None
        tensors = self._transform_tied(names, loaded) if self._transform else [loaded] * len(names)
        if self._consume:
            for name, tensor in zip(names, tensors, strict=True):
                self._consume(name, tensor)
            return
        # Each distinct tensor is converted once, so that tied names share the converted object.
        distinct = {id(tensor): tensor for tensor in tensors}
        converted = {
            key: frameworks.from_torch(tensor, self._framework) for key, tensor in distinct.items()
        }
        self._finished[target] = {
            name: converted[id(tensor)] for name, tensor in zip(names, tensors, strict=True)
        }

    def _transform_tied(self, names: list[str], loaded: torch.Tensor) -> list[torch.Tensor]:
        """Transform a tensor once for each name. A result that equals the first stays tied."""
        # A transform may work in place, so every name but the last gets a copy.
        with single_threaded():
            inputs = [*(allocation.clone(loaded) for _ in names[1:]), loaded]
        first, *others = [
            self._apply_transform(name, tensor) for name, tensor in zip(names, inputs, strict=True)
        ]
        return [first, *(first if ops.bitwise_equal(first, other) else other for other in others)]

    def _apply_transform(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        """Call the caller's `transform`, then apply the `dtype` option to what it returns."""
        assert self._transform
        returned = self._transform(name, frameworks.from_torch(tensor, self._framework))
        result = frameworks.to_torch(returned)
        if not isinstance(result, torch.Tensor):
            raise TypeError(f"transform gave {type(returned).__name__} for {name!r}, not a tensor")
        self._result_devices.device_of(result)  # the call waits for any GPU that it has looked up
        info = TensorInfo(ops.dtype_name(result.dtype), tuple(result.shape), result.nbytes)
        dtype = ops.torch_dtype(self._dtype_rule.dtype_for(name, info))
        with single_threaded():
            return result.to(dtype)
