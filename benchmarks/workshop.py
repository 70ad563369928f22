"""The files and servers of one benchmark run, each made when first asked for."""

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


class Workshop:
    def __init__(self, folder: Path, cleanup: ExitStack, idle_servers: bool = False) -> None:
        self.folder = folder
        self.cleanup = cleanup
        self._idle_servers = idle_servers
        self._facts: dict[str, Params] = {}

    def files(self, model: str, *suffixes: str) -> Params:
        """Write `<stem>.<suffix>` for each suffix."""
        stem = self.folder / model
        missing = [suffix for suffix in suffixes if not Path(f"{stem}.{suffix}").exists()]
        if missing or model not in self._facts:
            state = MODELS[model]()
            for suffix in missing:
                WRITERS[suffix](state, Path(f"{stem}.{suffix}"))
            os.sync()  # or write-back would compete with the first contenders
            self._facts[model] = {
                "model": model,
                "stem": str(stem),
                "nbytes": sum(tensor.nbytes for tensor in state.values()),
                "fingerprint": models.fingerprint(state),
            }
        data = map(str, self.folder.glob(f"{model}-*.data")) if "onnx" in suffixes else ()
        return self._facts[model] | {"warm": [*(f"{stem}.{suffix}" for suffix in suffixes), *data]}

    def saving(self, model: str) -> Params:
        return {"model": model, "nbytes": 1 << 30, "warm": [], "output": f"{self.folder}/output"}

    def scratch(self, name: str) -> Path:
        (self.folder / name).mkdir()
        return self.folder / name

    def _started(self, server: AbstractContextManager[T]) -> T:
        def start() -> T:
            if self._idle_servers:  # a process inherits this from the thread that starts it
                os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))
            return self.cleanup.enter_context(server)

        with ThreadPoolExecutor(1) as thread:
            return thread.submit(start).result()

    @cached_property
    def nginx(self) -> servers.Nginx:
        return self._started(servers.nginx(self.folder, self.scratch("nginx")))

    @cached_property
    def minio(self) -> stores.Service:
        return self._started(stores.minio(self.scratch("minio")))

    @cached_property
    def redis(self) -> stores.Service:
        return self._started(stores.redis_server(self.scratch("redis")))
