"""Checkpoints for Lightning's `Trainer`. See docs/guides/lightning.md.

Example:
    trainer = lightning.Trainer(plugins=[CheckpointIO(key=key)])
    trainer.fit(model, ckpt_path="last")
    model = load_from_checkpoint(Model, trainer.checkpoint_callback.best_model_path, key=key)
"""

# _plugin     `CheckpointIO`
# _loading    `load_from_checkpoint`, and the reading that it shares with the plugin
# _policy     decides whether a save may go on after its call has returned
# _queue      runs saves and removals in order, and keeps their errors
# _values     translates enums, OmegaConf and `AttributeDict`, and takes snapshots

from importlib.util import find_spec as _find_spec

if _find_spec("lightning") is None:
    raise ModuleNotFoundError(
        "aiotensor.integrations.lightning needs Lightning: pip install 'aiotensor[lightning]'",
        name="lightning",
    )

from aiotensor.api.docstrings import set_public_module as _set_public_module
from aiotensor.integrations.lightning._loading import load_from_checkpoint
from aiotensor.integrations.lightning._plugin import CheckpointIO

__all__ = ["CheckpointIO", "load_from_checkpoint"]

_set_public_module(__name__, *(globals()[name] for name in __all__))
