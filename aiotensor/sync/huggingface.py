"""The blocking versions of the calls in `aiotensor.integrations.huggingface`."""

from aiotensor.api.blocking import blocking as _blocking
from aiotensor.api.docstrings import set_public_module as _set_public_module
from aiotensor.integrations import huggingface as _huggingface

__all__ = ["load_adapter", "load_model", "load_tokenizer", "save_model", "update_model"]

load_adapter = _blocking(_huggingface.load_adapter)
load_model = _blocking(_huggingface.load_model)
load_tokenizer = _blocking(_huggingface.load_tokenizer)
save_model = _blocking(_huggingface.save_model)
update_model = _blocking(_huggingface.update_model)

for _call in (globals()[name] for name in __all__):
    _set_public_module(__name__, _call)
    if _call.__doc__:  # the examples must import this module
        _call.__doc__ = _call.__doc__.replace("from aiotensor.integrations", "from aiotensor.sync")
