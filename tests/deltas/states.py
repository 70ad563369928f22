"""States that compress and change as real weights do."""

import torch

import aiotensor
from tests.support.samples import MIB

KEY = bytes(range(32))


def weights(nbytes=MIB, seed=0):
    generator = torch.Generator().manual_seed(seed)
    sizes = {"embed": 3 * nbytes + 100, "layer": nbytes, "norm": 600, "empty": 0}
    return {
        name: torch.randn(size // 2, generator=generator).bfloat16() for name, size in sizes.items()
    }


def stepped(state, seed=1):
    """Return a copy in which about 2% of the values have moved to a neighbouring one."""
    generator, result = torch.Generator().manual_seed(seed), {}
    for name, tensor in state.items():
        bits = tensor.clone().view(torch.int16)
        chances = torch.rand(bits.shape, generator=generator)
        result[name] = (bits + (chances < 0.01).short() - (chances > 0.99).short()).view(
            tensor.dtype
        )
    return result


def versions(count, nbytes=MIB):
    states = [weights(nbytes)]
    for seed in range(1, count):
        states.append(stepped(states[-1], seed))
    return states


def module_of(state):
    module = torch.nn.Module()
    for name, tensor in state.items():
        module.register_buffer(name, tensor.clone())
    return module


def state_of(module):
    return dict(module.state_dict())


def save_chain(folder, states, **options):
    """Save each state as a delta of the one before it, and return the URLs."""
    urls = [f"{folder}/{number}.aiot" for number in range(len(states))]
    for state, url, base in zip(states, urls, [None, *urls], strict=False):
        aiotensor.sync.save(state, url, base=base, durable=False, **options)
    return urls
