"""The model files and servers that scenarios need. Each is created on first use, then reused."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack
from functools import cached_property, partial
from pathlib import Path
from typing import Any, TypeVar

import torch

import aiotensor
from benchmarks.scenario import Params
from harness import models, servers, stores

T = TypeVar("T")

KEY = bytes(range(32))
MODELS: dict[str, Callable[[], dict[str, torch.Tensor]]] = {
    "1GB": models.llama_like,
    "4GB": lambda: models.llama_like(40),
    "10GB": lambda: models.llama_like(104),
    "adapter": models.adapter,
    "small": models.many_small,
    "many": lambda: models.many_small(300_000),
}


def write_safetensors(state: dict[str, torch.Tensor], path: Path) -> None:
    import safetensors.torch

    safetensors.torch.save_file(state, path)


def write_tensorizer(state: dict[str, torch.Tensor], path: Any, **options: Any) -> None:
    from tensorizer import TensorSerializer

    serializer = TensorSerializer(path, **options)
    serializer.write_state_dict(state)
    serializer.close()


def write_encrypted_tensorizer(state: dict[str, torch.Tensor], path: Path) -> None:
    from tensorizer import EncryptionParams

    write_tensorizer(state, path, encryption=EncryptionParams(KEY))


# How to write a model, by file suffix. "ours.safetensors" is a safetensors file written by
# aiotensor, which adds checksums.
WRITERS: dict[str, Callable[[dict[str, torch.Tensor], Path], Any]] = {
    "aiot": aiotensor.sync.save,
    "ours.safetensors": aiotensor.sync.save,
    "safetensors": write_safetensors,
    "tensors": write_tensorizer,
    "encrypted.aiot": partial(aiotensor.sync.save, key=KEY),
    "encrypted.tensors": write_encrypted_tensorizer,
    "legacy.pt": partial(torch.save, _use_new_zipfile_serialization=False),
    **dict.fromkeys(("params", "onnx", "bpk"), aiotensor.sync.save),
    "pt": torch.save,
}


class Fixtures:
    """The files and servers that all the scenarios of one command share.

    Files are written in `folder`, which nginx also serves. Closing `cleanup` stops the servers.
    With `idle_servers`, the servers get only the CPU time that no other process wants.
    """

    def __init__(self, folder: Path, cleanup: ExitStack, idle_servers: bool = False) -> None:
        self.folder = folder
        self.cleanup = cleanup
        self._idle_servers = idle_servers
        self._model_params: dict[str, Params] = {}

    def files(self, model: str, *suffixes: str) -> Params:
        """Write `<stem>.<suffix>` for each suffix that is missing, and return a load's params."""
        stem = self.folder / model
        missing = [suffix for suffix in suffixes if not Path(f"{stem}.{suffix}").exists()]
        if missing or model not in self._model_params:
            state = MODELS[model]()
            for suffix in missing:
                WRITERS[suffix](state, Path(f"{stem}.{suffix}"))
            os.sync()  # otherwise write-back would compete with the first runs
            self._model_params[model] = {
                "model": model,
                "stem": str(stem),
                "nbytes": sum(tensor.nbytes for tensor in state.values()),
                "fingerprint": models.fingerprint(state),
            }
        paths = [f"{stem}.{suffix}" for suffix in suffixes]
        if "onnx" in suffixes:  # the tensors are in external data files
            paths += map(str, self.folder.glob(f"{model}-*.data"))
        return self._model_params[model] | {"cached_paths": paths}

    def save_params(self, model: str) -> Params:
        """Return a save's params. The run creates the model, in its own process."""
        return {
            "model": model,
            "nbytes": 1 << 30,
            "cached_paths": [],
            "output": f"{self.folder}/output",
        }

    def scratch(self, name: str) -> Path:
        """Create an empty subfolder, and return its path."""
        (self.folder / name).mkdir()
        return self.folder / name

    def _start(self, server: AbstractContextManager[T]) -> T:
        """Start a server from a temporary thread.

        A process inherits the scheduling policy of the thread that starts it, and the main thread
        must keep its normal policy.
        """

        def start() -> T:
            if self._idle_servers:
                os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))
            return self.cleanup.enter_context(server)

        with ThreadPoolExecutor(1) as thread:
            return thread.submit(start).result()

    @cached_property
    def nginx(self) -> servers.Nginx:
        return self._start(servers.nginx(self.folder, self.scratch("nginx")))

    @cached_property
    def minio(self) -> stores.Service:
        return self._start(stores.minio(self.scratch("minio")))

    @cached_property
    def redis(self) -> stores.Service:
        return self._start(stores.redis_server(self.scratch("redis")))
