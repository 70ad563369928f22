"""What the vLLM tests and the vLLM benchmark share: the settings of a CPU engine, and a model."""

import os
import shutil
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_MODEL_FILES = (
    "config.json",
    "generation_config.json",
    "model.safetensors",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer_config.json",
)
PROMPT = (
    "Paris is the capital of France, Rome is the capital of Italy, and Madrid is the capital of"
)

ENVIRONMENT = {
    # Nothing leaves the machine.
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    # vLLM would otherwise reserve a core, and pin its threads to the others.
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": "1",
}
ENGINE_OPTIONS = {
    "enforce_eager": True,
    "dtype": "bfloat16",
    "max_model_len": 256,
    "kv_cache_memory_bytes": 256 << 20,
    "gpu_memory_utilization": 0.2,
}


def copy_model(folder: Path) -> Path:
    """Copy `MODEL` to a new `folder`, from the hub's cache or else from the hub."""
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    from huggingface_hub import hf_hub_download

    folder.mkdir()
    for name in _MODEL_FILES:
        cached = hf_hub_download(MODEL, name)
        shutil.copyfile(cached, folder / name)
    return folder
