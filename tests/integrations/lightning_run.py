"""Trains a small transformers model in forked processes, which need not repeat the slow imports."""

import multiprocessing
import random
import threading
import time

import lightning
import numpy
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.optim import lr_scheduler
from transformers import GPT2Config, GPT2LMHeadModel

from aiotensor.integrations.lightning import CheckpointIO
from tests.integrations.lightning_models import create_trainer

KEY = bytes(range(32))
EPOCHS = 18
STEPS_PER_EPOCH = 2
KILLS = 4


class LanguageModel(lightning.LightningModule):
    def __init__(self, pipe, is_doomed):
        super().__init__()
        self.pipe, self.is_doomed = pipe, is_doomed
        tokens = {"vocab_size": 32, "bos_token_id": 0, "eos_token_id": 0}
        config = GPT2Config(n_positions=16, n_embd=16, n_layer=1, n_head=2, **tokens)
        assert config.resid_pdrop > 0
        self.model = GPT2LMHeadModel(config)

    def train_dataloader(self):
        return list(range(STEPS_PER_EPOCH))

    def training_step(self, batch):
        self.pipe.send(self.global_step)
        if self.is_doomed and self.current_epoch == EPOCHS - 1:
            threading.Event().wait()  # however late the kill comes, there is work left
        # Python chooses the length, NumPy the tokens, and torch the dropout.
        tokens = torch.from_numpy(numpy.random.randint(32, size=(2, random.randint(4, 16))))
        return self.model(tokens, labels=tokens).loss

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.01)
        warm_up = lr_scheduler.LinearLR(optimizer, 0.1, total_iters=8)
        decay = lr_scheduler.MultiStepLR(optimizer, [6, 14, 22], gamma=0.5)
        scheduler = lr_scheduler.SequentialLR(optimizer, [warm_up, decay], [8])
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    def on_save_checkpoint(self, checkpoint):
        checkpoint["random"] = random.getstate(), numpy.random.get_state(), torch.get_rng_state()

    def on_load_checkpoint(self, checkpoint):
        python_state, numpy_state, torch_state = checkpoint["random"]
        random.setstate(python_state)
        numpy.random.set_state(numpy_state)
        torch.set_rng_state(torch_state)


def train(folder, plugin, pipe, is_doomed):
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
    lightning.seed_everything(0)
    model = LanguageModel(pipe, is_doomed)
    callbacks = [ModelCheckpoint(folder / "checkpoints", save_last=True)] if plugin else []
    trainer = create_trainer(plugin, *callbacks, epochs=EPOCHS)
    trainer.fit(model, ckpt_path="last" if plugin else None)
    final = {
        "model": model.state_dict(),
        "optimizer": trainer.optimizers[0].state_dict()["state"],
        "lr": trainer.optimizers[0].param_groups[0]["lr"],
        "random": [random.random(), numpy.random.rand(), torch.rand(1)],
    }
    folder.mkdir(exist_ok=True)
    torch.save(final, folder / "final.pt")


def run(folder, plugin, kill_after=None):
    """Train in a child, and return its first step. `kill_after` is `(steps, further seconds)`."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=train, args=(folder, plugin, sender, bool(kill_after)))
    child.start()
    sender.close()
    try:
        step = first_step = receiver.recv()
        if kill_after:
            steps, seconds = kill_after
            while step < min(first_step + steps, (EPOCHS - 1) * STEPS_PER_EPOCH):
                step = receiver.recv()
            time.sleep(seconds)
            child.kill()
        child.join()
        assert child.exitcode == (-9 if kill_after else 0)
    finally:
        child.kill()
    return first_step


def train_with_kills(folder):
    """Kill and resume a run at seeded moments, then let it end. Return each run's first step."""
    moments = random.Random(17)
    kills = [(moments.randint(4, 8), moments.uniform(0, 0.04)) for _ in range(KILLS)]
    return [run(folder, CheckpointIO(key=KEY), kill) for kill in [*kills, None]]
