"""Layers that do more than copy when they load a state dict, and helpers for testing them.

Each entry of `ZOO` is a pair of functions: one builds the layer that is saved, and one the layer
that loads it. They differ where the checkpoint is from an older or an already used layer.
"""

import io
import threading
import warnings

import torch
import torchmetrics
from torch import nn
from torch.ao import quantization
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn.utils import parametrizations


def torch_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    return file


def copy_of_state(module):
    """Return the state dict as plain values, with None for each lazy tensor."""

    def copy(value):
        if nn.parameter.is_lazy(value):
            return None
        return value.detach().clone() if isinstance(value, torch.Tensor) else value

    return {name: copy(value) for name, value in module.state_dict().items()}


def join_lock_waiters():
    """Wait for the thread that a cancelled load has left in the queue of a blocking lock."""
    for thread in threading.enumerate():
        if thread.name == "aiotensor-commit":
            thread.join()


class Renamed(nn.Linear):
    """Accepts the names "gamma" and "beta" too."""

    def _load_from_state_dict(self, state, prefix, *rest):
        for old, new in [("gamma", "weight"), ("beta", "bias")]:
            if prefix + old in state:
                state[prefix + new] = state.pop(prefix + old)
        super()._load_from_state_dict(state, prefix, *rest)


class Versioned(nn.Linear):
    """Version 1 stored half the weight."""

    _version = 2

    def _load_from_state_dict(self, state, prefix, metadata, *rest):
        if metadata.get("version", 1) < 2 and f"{prefix}weight" in state:
            state[f"{prefix}weight"] = state[f"{prefix}weight"] * 2
        super()._load_from_state_dict(state, prefix, metadata, *rest)


class Scaled(nn.Module):
    def __init__(self, shape=()):
        super().__init__()
        self.scale = nn.Parameter(torch.rand(shape))


class WithExtraState(nn.Linear):
    def __init__(self):
        super().__init__(3, 3)
        self.settings = {"gain": torch.rand(2), "mode": str(torch.rand(1).item())}

    def get_extra_state(self):
        return self.settings

    def set_extra_state(self, state):
        self.settings = state


def linear():
    return nn.Linear(3, 3)


def with_old_names():
    return nn.ParameterDict({"gamma": torch.rand(3, 3), "beta": torch.rand(3)})


def swapping():
    """A parent whose hook exchanges and transposes the weights of its children."""

    def swap(module, state, prefix, *_):
        first, second = f"{prefix}0.weight", f"{prefix}1.weight"
        if first in state and second in state:
            state[first], state[second] = state[second].T, state[first].T

    module = nn.Sequential(linear(), linear())
    module.register_load_state_dict_pre_hook(swap)
    return module


def excusing():
    """A layer whose post-hook excuses every missing bias that torch has found so far."""

    def excuse(module, keys):
        keys.missing_keys[:] = [key for key in keys.missing_keys if not key.endswith(".bias")]

    module = linear()
    module.register_load_state_dict_post_hook(excuse)
    return module


def tied(head=linear):
    module = nn.Sequential(nn.Embedding(3, 3), head())
    module[1].weight = module[0].weight
    return module


def old_weight_norm():
    with warnings.catch_warnings(action="ignore"):
        return nn.utils.weight_norm(linear())


def weight_norm():
    return parametrizations.weight_norm(linear())


def spectral_norm():
    return nn.utils.spectral_norm(linear())


def batch_norm():
    return nn.BatchNorm1d(3)


def fake_quantize():
    return quantization.FakeQuantize(
        observer=quantization.MovingAveragePerChannelMinMaxObserver,
        qscheme=torch.per_channel_affine,
    )


def metric():
    module = torchmetrics.MeanMetric()
    module.persistent(True)
    return module


def list_metric():
    module = torchmetrics.CatMetric()
    module.persistent(True)
    return module


def used(build):
    def build_and_use():
        module = build()
        with torch.no_grad():
            module(torch.randn(4, 3))
        return module

    return build_and_use


def _same(build):
    return build, build


def _used_and_fresh(build):
    return used(build), build


ZOO = {
    "plain": _same(linear),
    "half": (lambda: linear().half(), linear),
    "batch_norm": _used_and_fresh(batch_norm),
    "instance_norm": _same(lambda: nn.InstanceNorm1d(3, affine=True, track_running_stats=True)),
    "boxed_scalar": (lambda: Scaled((1,)), Scaled),
    "extra_state": _same(WithExtraState),
    "renamed": (with_old_names, lambda: Renamed(3, 3)),
    "old_version": (linear, lambda: Versioned(3, 3)),
    "same_version": _same(lambda: Versioned(3, 3)),
    "swapping": _same(swapping),
    "excusing": (lambda: nn.Linear(3, 3, bias=False), excusing),
    "tied": _same(tied),
    "tied_to_custom": _same(lambda: tied(lambda: Renamed(3, 3))),
    "weight_norm": _same(weight_norm),
    "old_weight_norm": (old_weight_norm, weight_norm),
    "spectral_norm": _same(spectral_norm),
    "parametrized_spectral_norm": _same(lambda: parametrizations.spectral_norm(linear())),
    "orthogonal": _same(lambda: parametrizations.orthogonal(linear())),
    "lazy_linear": (linear, lambda: nn.LazyLinear(3)),
    "lazy_batch_norm": (used(batch_norm), nn.LazyBatchNorm1d),
    "observer": _used_and_fresh(quantization.MinMaxObserver),
    "channel_observer": _used_and_fresh(quantization.PerChannelMinMaxObserver),
    "histogram_observer": _used_and_fresh(lambda: quantization.HistogramObserver(bins=16)),
    "fake_quantize": _used_and_fresh(fake_quantize),
    "metric": _used_and_fresh(metric),
    "list_metric": _used_and_fresh(list_metric),
    "wrapped": (with_old_names, lambda: checkpoint_wrapper(Renamed(3, 3))),
    "wrapped_plain": (used(batch_norm), lambda: checkpoint_wrapper(batch_norm())),
}
