"""The model files and servers that scenarios need. Each is created on first use, then reused."""

import os
import shutil
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack
from functools import cached_property, partial
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import urlsplit

import torch

import aiotensor
from benchmarks.scenario import Params, Scenario
from harness import latency, models, ranks, servers, stores

T = TypeVar("T")

KEY = bytes(range(32))
REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROUND_TRIP_SECONDS = 0.03


def _download_real_model() -> str:
    """Return the path of the real model's weights in the hub's cache."""
    from huggingface_hub import hf_hub_download

    return hf_hub_download(REAL_MODEL, "model.safetensors")


def _load_real_model() -> dict[str, torch.Tensor]:
    import safetensors.torch

    return safetensors.torch.load_file(_download_real_model())


MODELS: dict[str, Callable[[], dict[str, torch.Tensor]]] = {
    "1GB": models.llama_like,
    "4GB": lambda: models.llama_like(40),
    "10GB": lambda: models.llama_like(104),
    "adapter": models.adapter,
    "small": models.many_small,
    "many": lambda: models.many_small(300_000),
    "tiny": lambda: models.many_small(4),
    "real": _load_real_model,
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


def write_flashpack(state: dict[str, torch.Tensor], path: Path) -> None:
    from flashpack.serialization import pack_to_file

    pack_to_file(state, str(path), target_dtype=None)


def write_gguf(state: dict[str, torch.Tensor], path: Path) -> None:
    """Write a bfloat16 model, without the vocabulary that would make `gguf` slow to open it."""
    import gguf

    writer = gguf.GGUFWriter(path, "llama")
    for name, tensor in state.items():
        assert tensor.dtype == torch.bfloat16
        bits = tensor.view(torch.int16).numpy()
        writer.add_tensor(name, bits, raw_dtype=gguf.GGMLQuantizationType.BF16)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_dcp(count: int, state: dict[str, torch.Tensor], path: Path) -> None:
    """Write a `torch.distributed.checkpoint` folder from `count` ranks, each with some rows."""
    source = path.with_suffix(".source")
    torch.save(state, source)
    try:
        results = ranks.run_ranks(count, _save_rows, source, path, timeout=600)
    finally:
        source.unlink()
    if results != [True] * count:
        raise RuntimeError(f"writing {path} failed: {results}")


def _save_rows(rank: int, source: Path, path: Path) -> bool:
    import torch.distributed.checkpoint as dcp
    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

    mesh = init_device_mesh("cpu", (torch.distributed.get_world_size(),))
    state = {
        name: distribute_tensor(tensor, mesh, [Shard(0)], src_data_rank=None)
        for name, tensor in torch.load(source, mmap=True).items()
    }
    dcp.save(state, checkpoint_id=path)
    return True


# How to write a model, by file suffix. "ours.safetensors" is a safetensors file written by
# aiotensor, which adds checksums.
WRITERS: dict[str, Callable[[dict[str, torch.Tensor], Path], Any]] = {
    "aiot": aiotensor.sync.save,
    "ours.safetensors": aiotensor.sync.save,
    "safetensors": write_safetensors,
    "tensors": write_tensorizer,
    "flashpack": write_flashpack,
    "encrypted.aiot": partial(aiotensor.sync.save, key=KEY),
    "encrypted.tensors": write_encrypted_tensorizer,
    "legacy.pt": partial(torch.save, _use_new_zipfile_serialization=False),
    **dict.fromkeys(("params", "onnx", "bpk"), aiotensor.sync.save),
    "pt": torch.save,
    "gguf": write_gguf,
    "1.dcp": partial(write_dcp, 1),
    "4.dcp": partial(write_dcp, 4),
}


class Fixtures:
    """The files and servers that all the scenarios of one command share.

    Files are written in `folder`, which nginx also serves. Closing `cleanup` stops the servers.
    With `idle_servers`, the servers get only the CPU time that no other process wants.
    `default_model` is used wherever a scenario asks for the model "1GB".
    """

    def __init__(
        self,
        folder: Path,
        cleanup: ExitStack,
        idle_servers: bool = False,
        default_model: str = "1GB",
    ) -> None:
        self.folder = folder
        self.cleanup = cleanup
        self._idle_servers = idle_servers
        self._model_params: dict[str, Params] = {}
        self._setup_params: dict[Callable[[Any], Params], Params] = {}
        self._substitutes = {"1GB": default_model}

    def set_up(self, scenario: Scenario) -> Params:
        """Return a scenario's params. A scenario and its busy variant share one setup."""
        if scenario.setup not in self._setup_params:
            self._setup_params[scenario.setup] = scenario.setup(self)
        return self._setup_params[scenario.setup]

    def files(self, model: str, *suffixes: str) -> Params:
        """Write `<stem>.<suffix>` for each suffix that is missing, and return a load's params."""
        stem, source = self.folder / model, self._substitutes.get(model, model)
        if source == "real" and not Path(f"{stem}.safetensors").exists():
            shutil.copyfile(_download_real_model(), f"{stem}.safetensors")  # as it was published
        missing = [suffix for suffix in suffixes if not Path(f"{stem}.{suffix}").exists()]
        if missing or model not in self._model_params:
            state = MODELS[source]()
            for suffix in missing:
                WRITERS[suffix](state, Path(f"{stem}.{suffix}"))
            os.sync()  # otherwise write-back would compete with the first runs
            self._model_params[model] = {
                "model": source,
                "stem": str(stem),
                "nbytes": sum(tensor.nbytes for tensor in state.values()),
                "fingerprint": models.fingerprint(state),
            }
        paths = [f"{stem}.{suffix}" for suffix in suffixes]
        for folder in list(filter(os.path.isdir, paths)):
            paths.remove(folder)
            paths += map(str, Path(folder).iterdir())
        if "onnx" in suffixes:  # the tensors are in external data files
            paths += map(str, self.folder.glob(f"{model}-*.data"))
        return self._model_params[model] | {"cached_paths": paths}

    def save_params(self, model: str) -> Params:
        """Return a save's params. The run creates the model, in its own process."""
        return {
            "model": self._substitutes.get(model, model),
            "nbytes": 1 << 30,
            "cached_paths": [],
            "output": f"{self.folder}/output",
        }

    def scratch(self, name: str) -> Path:
        """Create an empty subfolder, and return its path."""
        (self.folder / name).mkdir()
        return self.folder / name

    def start(self, server: AbstractContextManager[T]) -> T:
        """Start a server from a temporary thread.

        A process inherits the scheduling policy of the thread that starts it, and the main thread
        must keep its normal policy.
        """

        def enter() -> T:
            if self._idle_servers:
                os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))
            return self.cleanup.enter_context(server)

        with ThreadPoolExecutor(1) as thread:
            return thread.submit(enter).result()

    @cached_property
    def nginx(self) -> servers.Nginx:
        return self.start(servers.nginx(self.folder, self.scratch("nginx")))

    @cached_property
    def minio(self) -> stores.Service:
        return self.start(stores.minio(self.scratch("minio")))

    @cached_property
    def minio_tls(self) -> stores.Service:
        return self.start(stores.minio(self.scratch("minio-tls"), secure=True))

    @cached_property
    def distant_nginx_url(self) -> str:
        """The URL of a proxy to nginx that adds `ROUND_TRIP_SECONDS` to each round trip."""
        nginx_port = urlsplit(self.nginx.url).port
        assert nginx_port
        proxy = latency.delaying_proxy(nginx_port, ROUND_TRIP_SECONDS, self.scratch("latency"))
        return f"http://127.0.0.1:{self.start(proxy)}"

    @cached_property
    def redis(self) -> stores.Service:
        return self.start(stores.redis_server(self.scratch("redis")))
