"""A tiny module and a quiet trainer for the tests of the Lightning plugin."""

import enum
import pickle

import lightning
import torch
from lightning.pytorch.strategies import DDPStrategy

from aiotensor.integrations.lightning import load_from_checkpoint


class Activation(enum.Enum):
    RELU = 1
    GELU = 2


class Split(enum.StrEnum):
    TRAIN = "train"


class Tokenizer:
    """An object that only pickled code could create."""


class Tiny(lightning.LightningModule):
    """Logs `score`, which is lowest in epoch 1 and rises after it."""

    def __init__(self, **settings):
        super().__init__()
        self.save_hyperparameters(logger=False)
        self.settings = settings
        self.layer = torch.nn.Linear(2, 2)

    def train_dataloader(self):
        return torch.ones(1, 1, 2)

    test_dataloader = train_dataloader

    def training_step(self, batch):
        self.log("score", abs(self.current_epoch - 1.25))
        return self.layer(batch).square().sum()

    def test_step(self, batch):
        self.log("bias", self.layer.bias[0])

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.1)


class Configured(Tiny):
    """Takes all its hyperparameters as one argument, as with Hydra."""

    def __init__(self, config):
        super(Tiny, self).__init__()
        self.save_hyperparameters(config, logger=False)
        self.config = config
        self.layer = torch.nn.Linear(2, 2)


class ReadsOnEveryRank(lightning.Callback):
    """Saves at the end of training, and has each rank read the file at once."""

    def __init__(self, path, key):
        self.path, self.key = path, key

    def on_train_end(self, trainer, module):
        trainer.save_checkpoint(self.path)
        loaded = load_from_checkpoint(Tiny, self.path, key=self.key)
        assert torch.equal(loaded.layer.weight, module.layer.weight)
        self.path.with_suffix(f".read-by-{trainer.global_rank}").touch()


class QuickSpawn(DDPStrategy):
    """`ddp_spawn`'s launcher and its pickling of the plugin, but forked to skip the slow imports.

    The ranks meet through a file, because torch's own server listens on all addresses.
    """

    def __init__(self, store, start_method="fork"):
        super().__init__(start_method=start_method)
        self.store = store

    def setup_distributed(self):
        torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
        self.checkpoint_io = pickle.loads(pickle.dumps(self.checkpoint_io))
        self.set_world_ranks()
        torch.distributed.init_process_group(
            "gloo", f"file://{self.store}", rank=self.global_rank, world_size=self.world_size
        )
        super().setup_distributed()


def create_trainer(plugin, *callbacks, epochs=1, **options):
    return lightning.Trainer(
        accelerator="cpu",
        plugins=[plugin] if plugin else None,
        callbacks=list(callbacks),
        max_epochs=epochs,
        logger=False,
        enable_checkpointing=any(
            isinstance(c, lightning.pytorch.callbacks.Checkpoint) for c in callbacks
        ),
        enable_model_summary=False,
        enable_progress_bar=False,
        **options,
    )
