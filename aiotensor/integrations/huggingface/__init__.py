"""Whole transformers models, their tokenizers and PEFT adapters. See docs/hugging-face.md.

A model is one .aiot object, or an ordinary model folder on any store. `aiotensor.sync.huggingface`
has the blocking versions of these calls.
"""

# Each public call has a module of its own name. Those modules, `_files` and `_worker` are imported
# with the package, so they must not import torch, transformers or peft. The others do, and are
# imported only in a worker:
#
#     _config     config.json and generation_config.json, and the choice of the model's class
#     _weights    how stored names become the model's, and the error for weights that do not fit
#     _building   creates a model from its config and its stored tensors
#     _swapping   checks and converts new weights for a live model, and copies them in
#     _adapters   looks through what PEFT has put into a model
#     _attaching adds an adapter to a model, and takes it out again after a failure

from aiotensor.api.docstrings import set_public_module as _set_public_module
from aiotensor.integrations.huggingface._load_adapter import load_adapter
from aiotensor.integrations.huggingface._load_model import load_model
from aiotensor.integrations.huggingface._load_tokenizer import load_tokenizer
from aiotensor.integrations.huggingface._save_model import save_model
from aiotensor.integrations.huggingface._update_model import update_model

__all__ = ["load_adapter", "load_model", "load_tokenizer", "save_model", "update_model"]

_set_public_module(__name__, *(globals()[name] for name in __all__))
