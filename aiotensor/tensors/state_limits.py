"""Refuses a state that could not be loaded again, before a save spends time or memory on it."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy
import torch

from aiotensor.core.errors import LimitError
from aiotensor.format import limits
from aiotensor.tensors import ops


class _TooDeepError(Exception):
    """The state contains itself, or is nested too deeply."""


def check_state_limits(state: object) -> None:
    """Raise `LimitError` if the state has too many tensors, or meta tensors that are too large.

    Tied tensors count once.
    """
    count, meta_nbytes = 0, {}
    try:
        for value in _tensors_in([state], 0):
            count += 1
            if isinstance(value, torch.Tensor) and value.is_meta and not ops.why_unsupported(value):
                meta_nbytes[ops.memory_identity(value)] = value.nbytes
    except _TooDeepError:  # building the tree reports this, with the path
        return
    if count > limits.TENSORS:  # only then is it worth finding the ties
        distinct = set(map(_identity_hash, _tensors_in([state], 0)))
        limits.check("the tensor count", len(distinct), limits.TENSORS)
    check_meta_nbytes(sum(meta_nbytes.values()))


def check_meta_nbytes(nbytes: int) -> None:
    """Raise `LimitError` if a load would refuse to allocate meta tensors of this total size."""
    if nbytes > limits.DATALESS_NBYTES:
        raise LimitError(
            f"the size of the meta tensors is {nbytes:,}, over the limit of "
            f"{limits.DATALESS_NBYTES:,}; they hold no data, so give them values or leave them out"
        )


def _tensors_in(container: Any, depth: int) -> Iterator[Any]:
    if depth > limits.NESTING:
        raise _TooDeepError
    for value in container.values() if isinstance(container, Mapping) else container:
        if isinstance(value, (numpy.ndarray, torch.Tensor, numpy.number, numpy.bool_)):
            yield value
        elif isinstance(value, (list, tuple, Mapping)):
            yield from _tensors_in(value, depth + 1)


def _identity_hash(value: object) -> int:
    """A hash takes less memory than an identity. The writers count exactly in any case."""
    is_stored_tensor = isinstance(value, torch.Tensor) and not ops.why_unsupported(value)
    return hash(ops.memory_identity(value)) if is_stored_tensor else id(value)  # type: ignore[arg-type]
