"""Makes sure that the config, every rank and every reload use one version of a checkpoint.

The *version* of an .aiot file is a hash of its digest, and is known as soon as the file is open.
Other formats have no digest. Their version is a hash of the tensors, and is known only after the
last one has been read.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import xxhash

from aiotensor import FormatError, MismatchError, SourceChangedError, sync

if TYPE_CHECKING:
    import torch

CONFIG = "config.json"
# These entries change from save to save, and vLLM computes the same with any value of them.
_BOOKKEEPING = ("_name_or_path", "transformers_version", "use_cache", "dtype", "torch_dtype")


def version_at_open(checkpoint: sync.Checkpoint) -> str | None:
    """Return the version of an .aiot file, or None for another format."""
    if checkpoint.digest is None:
        return None
    # The version is logged, and the digest of an encrypted file must stay as secret as its index.
    return hashlib.sha256(f"aiotensor vllm version {checkpoint.digest}".encode()).hexdigest()


class Weights:
    """The tensors of an open checkpoint, as `(name, tensor)`, for one pass.

    Args:
        checkpoint: The open checkpoint.
        version: The version that it must have, or None for any.
        ties: `{name: first name}` for the parameters that the model holds once under two names.

    Attributes:
        version: The checkpoint's version. For formats other than .aiot, the pass sets it.
    """

    def __init__(
        self, checkpoint: sync.Checkpoint, version: str | None, ties: Mapping[str, str]
    ) -> None:
        self.checkpoint = checkpoint
        self.version = version_at_open(checkpoint)
        self._required_version = version
        stored = checkpoint.tensors
        self._ties = {name: first for name, first in ties.items() if {name, first} <= stored.keys()}
        self._iterator = self._read()
        if self.version:
            self._check_version()

    def __iter__(self) -> Iterator[tuple[str, torch.Tensor]]:
        return self._iterator

    def finish(self) -> str:
        """Read the tensors that are left, so that every check has run, and return the version."""
        for _ in self._iterator:
            pass
        assert self.version
        return self.version

    def _read(self) -> Iterator[tuple[str, torch.Tensor]]:
        tied_names = {*self._ties, *self._ties.values()}
        hashes = {}
        for name, tensor in self.checkpoint.stream():
            if self.version is None or name in tied_names:
                hashes[name] = _hash_tensor(tensor)
            yield name, tensor
        for name, first in self._ties.items():
            # vLLM finds this out only from local safetensors files. Otherwise it drops `name`.
            if hashes[name] != hashes[first]:
                raise MismatchError(
                    f"the model ties {name} to {first}, but they differ in the checkpoint; start "
                    "vLLM with hf_overrides={'tie_word_embeddings': False}"
                )
        if self.version is None:
            self.version = hashlib.sha256(repr(sorted(hashes.items())).encode()).hexdigest()
            self._check_version()

    def _check_version(self) -> None:
        if self._required_version not in (None, self.version):
            raise SourceChangedError(
                "the checkpoint has been replaced since it was chosen; to use the new one, call "
                "engine_args or update_weights again"
            )


def _hash_tensor(tensor: torch.Tensor) -> bytes:
    import torch

    return xxhash.xxh3_128_digest(tensor.reshape(-1).view(torch.uint8).numpy().data)


def check_config(checkpoint: sync.Checkpoint, folder: str) -> None:
    """Raise if the checkpoint has a config, and it is not the one that vLLM read from `folder`."""
    path = Path(folder, CONFIG)
    if CONFIG not in checkpoint.files or not path.is_file():
        return
    own = json.loads(path.read_bytes())
    try:
        new = dict(json.loads(checkpoint.read_file(CONFIG)))
    except (TypeError, ValueError):
        raise FormatError(f"{CONFIG} does not hold a JSON object") from None
    names = (own.keys() | new.keys()).difference(_BOOKKEEPING)
    if different := sorted(name for name in names if own.get(name) != new.get(name)):
        raise MismatchError(
            f"the checkpoint's {CONFIG} differs from the engine's in {', '.join(different)}; "
            "start an engine from this checkpoint's files, or set check_config to false if the "
            "difference is harmless"
        )
