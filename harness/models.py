"""Made-up weights with the shapes of a real model."""

import torch
import xxhash


def llama_like(layers: int = 8) -> dict[str, torch.Tensor]:
    """bfloat16 with random bits: 0.26 GB of embeddings and 0.09 GB a layer, so 8 make 1.02 GB."""
    width, hidden, vocabulary = 2048, 5632, 32000
    shapes = {"embed.weight": (vocabulary, width)}
    for layer in range(layers):
        shapes |= {
            f"layers.{layer}.{name}.weight": shape
            for name, shape in {
                "attention_norm": (width,),
                "q": (width, width),
                "k": (width // 2, width),
                "v": (width // 2, width),
                "o": (width, width),
                "mlp_norm": (width,),
                "gate": (hidden, width),
                "up": (hidden, width),
                "down": (width, hidden),
            }.items()
        }
    return _random(shapes | {"norm.weight": (width,), "head.weight": (vocabulary, width)})


def many_small(count: int = 30_000) -> dict[str, torch.Tensor]:
    return _random({f"experts.{number}.weight": (2048,) for number in range(count)})


def adapter() -> dict[str, torch.Tensor]:
    """8 MiB, as LoRA of rank 16 on two projections of 16 layers."""
    return _random({f"lora.{number}.weight": (16, 4096) for number in range(64)})


def _random(shapes: dict[str, tuple[int, ...]]) -> dict[str, torch.Tensor]:
    generator = torch.Generator().manual_seed(0)
    state = {name: torch.empty(shape, dtype=torch.bfloat16) for name, shape in shapes.items()}
    for tensor in state.values():
        # Without the top bit of each exponent, so that no value is NaN or infinite.
        tensor.view(torch.int64).random_(generator=generator).bitwise_and_(0x3FFF3FFF3FFF3FFF)
    return state


def as_module(state: dict[str, torch.Tensor]) -> torch.nn.Module:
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
    total = xxhash.xxh3_128()
    for name in sorted(state):
        total.update(name.encode())
        total.update(state[name].detach().cpu().reshape(-1).view(torch.uint8).numpy())
    return total.hexdigest()
