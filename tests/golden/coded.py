"""What the golden files with compression, deltas and signatures hold."""

import torch
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec, ed25519

ED25519 = ed25519.Ed25519PrivateKey.from_private_bytes(bytes(range(32)))
P256 = ec.derive_private_key(12345, ec.SECP256R1())


def public_bytes(key, encoding=serialization.Encoding.PEM):
    return key.public_key().public_bytes(encoding, serialization.PublicFormat.SubjectPublicKeyInfo)


def version(number):
    """Return a state whose versions share chunks of 4,096 bytes in every possible way."""
    counting = torch.arange(6000)
    state = {
        "frozen": counting.to(torch.int32),
        "trained": (counting % 128 + 0x3C00).to(torch.int16),
        "wide": counting[:600] * 3,
        "scrambled": (counting * (counting + 7 + number) * 2654435761 >> 9).to(torch.uint8),
        f"only in {number}": torch.zeros(5000, dtype=torch.uint8),
        "step": number,
    }
    for step in range(1, number + 1):
        state["trained"][step : 4000 : 50 * step] += 2 * step - 3
        state["wide"][step] = -step
    state["trained"] = state["trained"].view(torch.bfloat16)
    state["wide"] = state["wide"].view(torch.complex128)
    return state
