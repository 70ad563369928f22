"""Seeded random weights with the shapes of real models, and a hash to compare them by."""

import torch
import xxhash


def llama_like(layers: int = 8) -> dict[str, torch.Tensor]:
    """Return random bfloat16 weights in the shapes of a small Llama.

    The embeddings take 0.26 GB and each layer 0.09 GB, so 8 layers come to 1.02 GB.
    """
    width, hidden, vocabulary = 2048, 5632, 32000
    layer_shapes = {
        "attention_norm": (width,),
        "q": (width, width),
        "k": (width // 2, width),
        "v": (width // 2, width),
        "o": (width, width),
        "mlp_norm": (width,),
        "gate": (hidden, width),
        "up": (hidden, width),
        "down": (width, hidden),
    }
    shapes = {"embed.weight": (vocabulary, width)}
    for layer in range(layers):
        for name, shape in layer_shapes.items():
            shapes[f"layers.{layer}.{name}.weight"] = shape
    return _random_state(shapes | {"norm.weight": (width,), "head.weight": (vocabulary, width)})


def many_small(count: int = 30_000) -> dict[str, torch.Tensor]:
    """Return `count` tensors of 4 KiB each."""
    return _random_state({f"experts.{number}.weight": (2048,) for number in range(count)})


def adapter() -> dict[str, torch.Tensor]:
    """Return 8 MiB of weights, like a LoRA adapter of rank 16 on two projections of 16 layers."""
    return _random_state({f"lora.{number}.weight": (16, 4096) for number in range(64)})


def _random_state(shapes: dict[str, tuple[int, ...]]) -> dict[str, torch.Tensor]:
    generator = torch.Generator().manual_seed(0)
    state = {name: torch.empty(shape, dtype=torch.bfloat16) for name, shape in shapes.items()}
    for tensor in state.values():
        # Clear the sign and the exponent's top bit in each value, so that none is NaN or infinite.
        tensor.view(torch.int64).random_(generator=generator).bitwise_and_(0x3FFF3FFF3FFF3FFF)
    return state


def as_module(state: dict[str, torch.Tensor]) -> torch.nn.Module:
    """Return a module whose parameters have the flat names in `state` and share its memory."""
    module = torch.nn.Module()
    for name, tensor in state.items():
        *path, attribute = name.split(".")
        owner = module
        for part in path:
            if not hasattr(owner, part):
                owner.add_module(part, torch.nn.Module())
            owner = getattr(owner, part)
        owner.register_parameter(attribute, torch.nn.Parameter(tensor))
    return module


def fingerprint(state: dict[str, torch.Tensor]) -> str:
    """Return a hash of the tensors' names and bytes. The order of `state` does not matter."""
    hasher = xxhash.xxh3_128()
    for name in sorted(state):
        hasher.update(name.encode())
        hasher.update(state[name].detach().cpu().reshape(-1).view(torch.uint8).numpy())
    return hasher.hexdigest()
