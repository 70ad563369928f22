"""`save_model`, which stores a model or an adapter with the files that belong to it."""

from __future__ import annotations

import copy
import json
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from aiotensor.api.client import AnyClient
from aiotensor.api.docstrings import with_option_docs
from aiotensor.api.options import URL, Checksum, StorageOptions
from aiotensor.api.save import save
from aiotensor.core import urls
from aiotensor.core.calls import public_call
from aiotensor.core.checks import check_flags
from aiotensor.core.sizes import Size
from aiotensor.core.warnings import list_names
from aiotensor.integrations.huggingface._files import (
    ADAPTER_CONFIG,
    CONFIG,
    GENERATION_CONFIG,
    WEIGHTS_SUFFIXES,
)
from aiotensor.integrations.huggingface._worker import worker_for
from aiotensor.pipeline.keys import Keys, Sign
from aiotensor.pipeline.progress import Progress
from aiotensor.pipeline.save.commit import Receipt

if TYPE_CHECKING:
    import torch


class _Content(NamedTuple):
    tensors: dict[str, Any]
    files: dict[str, bytes]
    metadata: dict[str, str]


@with_option_docs
@public_call
async def save_model(
    model: torch.nn.Module,
    url: URL,
    *,
    tokenizer: object = None,
    files: Mapping[str, bytes] | None = None,
    adapter: str | None = None,
    save_embedding_layers: bool = False,
    metadata: Mapping[str, str] | None = None,
    key: Keys = None,
    checksum: Checksum = "xxh3",
    compress: bool = False,
    base: str | os.PathLike[str] | None = None,
    sign: Sign = None,
    max_shard_bytes: Size | None = None,
    prune: bool = False,
    overwrite: bool = True,
    progress: Progress = None,
    client: AnyClient = None,
    storage_options: StorageOptions = None,
) -> Receipt:
    """Save a transformers model with its configs, or the adapter of a PEFT model.

    The tensors get the names and the layout that `save_pretrained` gives them, and go straight to
    the store. Do not change the model until the call returns.

    Args:
        model: A transformers model, or a PEFT model.
        url: Where to save. A name that ends in ".aiot" becomes one object, which is published
            in one step. A name that ends in ".safetensors" gets the other files beside it.
            Any other name is a folder, on any store, that `from_pretrained` can load.
        tokenizer: A tokenizer or a processor to store with the model. Its files pass through
            a private temporary folder.
        files: More files to store with the model, as `{name: bytes}`.
        adapter: The name of the adapter to save. By default, it is the active one.
        save_embedding_layers: If true, save the embeddings with the adapter. Pass it if you
            have resized them.

    Returns:
        A `Receipt` with the URL, the size and the digest of the checkpoint.

    Raises:
        AiotensorError: The checkpoint cannot be written, as for `aiotensor.save`.
        ImportError: transformers is not installed.
        TypeError, ValueError: An argument is wrong, or the model is offloaded.

    Example:
        from aiotensor.integrations import huggingface
        from transformers import GPT2Config, GPT2LMHeadModel

        model = GPT2LMHeadModel(GPT2Config(n_layer=1, n_head=1, n_embd=8))
        await huggingface.save_model(model, "model.aiot", key=aiotensor.generate_key())
        await huggingface.save_model(model, "folder")
        model = GPT2LMHeadModel.from_pretrained("folder")
    """
    check_flags(save_embedding_layers=save_embedding_layers)
    if tokenizer is not None and not hasattr(tokenizer, "save_pretrained"):
        raise TypeError(f"tokenizer must be a tokenizer, not {type(tokenizer).__name__}")
    with worker_for(url) as worker:
        await worker.require("transformers")
        content = await worker.run(_collect, model, tokenizer, adapter, save_embedding_layers)
    is_adapter = ADAPTER_CONFIG in content.files
    destination = _destination(url, "adapter_model" if is_adapter else "model")
    if is_adapter and max_shard_bytes is not None:
        raise ValueError("PEFT cannot load an adapter from shards; leave max_shard_bytes out")
    return await save(
        content.tensors,
        destination,
        files={**content.files, **(files or {})},
        metadata={**(metadata or {}), **content.metadata, "format": "pt"},
        key=key,
        checksum=checksum,
        compress=compress,
        base=base,
        sign=sign,
        max_shard_bytes=max_shard_bytes,
        prune=prune,
        overwrite=overwrite,
        progress=progress,
        client=client,
        storage_options=storage_options,
    )


def _destination(url: URL, stem: str) -> URL:
    """Return the URL of the weights: `url` itself, or the usual file in the folder `url`."""
    if not isinstance(url, str | os.PathLike):
        return url
    url = os.fsdecode(url)
    path = urls.path_of(url)
    if not path or path.lower().endswith(WEIGHTS_SUFFIXES):
        return url
    name = f"{stem}.safetensors" if path.endswith("/") else f"/{stem}.safetensors"
    return urls.with_name_suffix(url, name)


def _collect(model: Any, tokenizer: Any, adapter: str | None, embeddings: bool) -> _Content:
    from aiotensor.integrations.huggingface import _adapters  # only in a worker

    base = _adapters.base_model(model)
    model = _adapters.uncompiled(model)
    if _adapters.is_peft_model(model) or _adapters.adapter_layers(base):
        content = _adapter_content(model, adapter, embeddings)
    elif adapter is not None:
        raise ValueError(f"the model has no adapters, so it cannot save the adapter {adapter!r}")
    else:
        content = _model_content(base)
    if names := [name for name, tensor in content.tensors.items() if tensor.is_meta]:
        raise ValueError(
            f"{list_names(names)} are on the meta device, as in an offloaded model; "
            "load the model onto real devices, or use its save_pretrained"
        )
    if tokenizer is not None:
        with tempfile.TemporaryDirectory(prefix="aiotensor-") as folder:
            tokenizer.save_pretrained(folder)
            for path in filter(Path.is_file, sorted(Path(folder).rglob("*"))):
                content.files[path.relative_to(folder).as_posix()] = path.read_bytes()
    return content


def _model_content(model: Any) -> _Content:
    """Take the steps of `save_pretrained`, which itself can write only to a local folder."""
    from transformers.core_model_loading import revert_weight_conversion
    from transformers.modeling_utils import remove_tied_weights_from_state_dict

    config = copy.deepcopy(model.config)
    config.dtype = model.dtype
    config.architectures = [type(model).__name__]
    vars(config).pop("transformers_weights", None)  # the name of the file that it was loaded from
    files = {CONFIG: config.to_json_string().encode()}
    if model.can_generate():
        settings = model.generation_config.to_json_string(keys_to_pop=["compile_config"])
        files[GENERATION_CONFIG] = settings.encode()

    tensors, metadata = None, {}
    if quantizer := getattr(model, "hf_quantizer", None):
        if not quantizer.is_serializable():
            raise ValueError("transformers cannot save a model with this kind of quantization")
        tensors, metadata = quantizer.get_state_dict_and_metadata(model)
        model = _without_quantizer_rules(model)
    tensors = tensors or model.state_dict()
    for name in model._keys_to_ignore_on_save or ():
        tensors.pop(name, None)
    tensors = remove_tied_weights_from_state_dict(tensors, model)
    return _Content(dict(revert_weight_conversion(model, tensors)), files, metadata)


def _without_quantizer_rules(model: Any) -> Any:
    """Return a shallow copy of the model that has forgotten how its quantized weights were joined.

    The state dict has their parts apart already, and transformers cannot reverse those rules.
    """
    model = copy.copy(model)
    if rules := getattr(model, "_weight_conversions", None):
        model._weight_conversions = [
            rule
            for rule in rules
            if not any(hasattr(step, "hf_quantizer") for step in getattr(rule, "operations", ()))
        ]
    return model


def _adapter_content(model: Any, name: str | None, embeddings: bool) -> _Content:
    import peft

    if name is None:
        is_wrapped = isinstance(model, peft.PeftModel)
        active = model.active_adapters if is_wrapped else _active_in_layers(model)
        name = active[0] if len(active) == 1 else None
    if name not in model.peft_config:
        raise ValueError(f"pass one of {list(model.peft_config)} as adapter, to say which to save")
    # By default, PEFT would ask the hub whether the embeddings have been resized.
    tensors = peft.get_peft_model_state_dict(
        model, adapter_name=name, save_embedding_layers=embeddings
    )
    if not isinstance(model, peft.PeftModel):
        tensors = {f"base_model.model.{key}": tensor for key, tensor in tensors.items()}
    settings = {**model.peft_config[name].to_dict(), "inference_mode": True}
    text = json.dumps(settings, indent=2, default=sorted)  # some settings are sets
    return _Content(tensors, {ADAPTER_CONFIG: text.encode()}, {})


def _active_in_layers(model: Any) -> list[str]:
    """Return the active adapters of a model that has injected layers, but no PEFT wrapper."""
    from aiotensor.integrations.huggingface._adapters import adapter_layers

    return list(adapter_layers(model)[0].active_adapters)
