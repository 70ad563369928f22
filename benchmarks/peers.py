"""The load cases of obstore, flashpack and fastsafetensors."""

import asyncio
import json
import os
import warnings
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import torch

from benchmarks.scenario import Case, Params, TimedCall

_SAFETENSORS_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}


def _prepare_flashpack(params: Params) -> TimedCall:
    os.environ["FLASHPACK_CPU_PARALLEL_READ"] = "1"  # otherwise it only maps the file
    from flashpack.deserialization import iterate_from_flash_tensor, read_flashpack_file

    path = f"{params['stem']}.flashpack"
    return lambda: dict(iterate_from_flash_tensor(*read_flashpack_file(path)))


FLASHPACK = Case("flashpack", "peer", _prepare_flashpack, "flashpack")


def fastsafetensors(threads: int) -> Case:
    def prepare(params: Params) -> TimedCall:
        from fastsafetensors import SafeTensorsFileLoader

        owners = []  # the tensors are views of these objects' memory, which saves a clone

        def load() -> dict[str, torch.Tensor]:
            loader = SafeTensorsFileLoader(None, "cpu", nogds=True, max_threads=threads)
            loader.add_filenames({0: [f"{params['stem']}.safetensors"]})
            buffer = loader.copy_files_to_device(max_copy_block_size=64 << 20)
            owners.extend((loader, buffer))
            return {name: buffer.get_tensor(name) for name in loader.get_keys()}

        return load

    return Case(f"fastsafetensors, {threads} threads", "peer", prepare, "safetensors")


async def _read_safetensors(store: Any, path: str, requests: int) -> dict[str, torch.Tensor]:
    """Read a safetensors file from an obstore store, with one request for each tensor."""
    header_nbytes = int.from_bytes(await store.get_range_async(path, start=0, end=8), "little")
    data_offset = 8 + header_nbytes
    header = json.loads(bytes(await store.get_range_async(path, start=8, end=data_offset)))
    header.pop("__metadata__", None)
    slots = asyncio.Semaphore(requests)

    async def read(entry: dict[str, Any]) -> torch.Tensor:
        start, end = (data_offset + offset for offset in entry["data_offsets"])
        async with slots:
            data = await store.get_range_async(path, start=start, end=end)
        dtype = _SAFETENSORS_DTYPES[entry["dtype"]]
        return torch.frombuffer(data, dtype=dtype).view(entry["shape"])

    return dict(zip(header, await asyncio.gather(*map(read, header.values())), strict=True))


def obstore(requests: int) -> Case:
    """Return a case for HTTP, HTTPS or S3 that keeps `requests` requests in flight."""

    def prepare(params: Params) -> TimedCall:
        from obstore.store import HTTPStore, S3Store

        # The tensors keep obstore's read-only buffers, which saves a copy.
        warnings.filterwarnings("ignore", "The given buffer is not writable")
        url = urlsplit(f"{params['stem']}.safetensors")
        options: Any = {"allow_http": True, "timeout": "600s"}
        if ca_file := params.get("storage_options", {}).get("ca_file"):
            options["root_certificate"] = Path(ca_file).read_bytes()

        async def load() -> dict[str, torch.Tensor]:
            if url.scheme == "s3":
                endpoint = os.environ["AWS_ENDPOINT_URL"]
                store: Any = S3Store(url.netloc, endpoint=endpoint, client_options=options)
            else:
                store = HTTPStore(f"{url.scheme}://{url.netloc}", client_options=options)
            return await _read_safetensors(store, url.path.lstrip("/"), requests)

        return load

    return Case(f"obstore, {requests} requests", "peer", prepare, "safetensors")
