"""A training loop that keeps its last three checkpoints, and resumes bit for bit after a kill.

python -m examples.training FOLDER_URL STEPS
"""

import random
import sys

import numpy
import torch
from torch.optim import lr_scheduler
from transformers import GPT2Config, GPT2LMHeadModel

import aiotensor


def new_model():
    config = GPT2Config(vocab_size=256, n_positions=32, n_embd=32, n_layer=2, n_head=2)
    config.bos_token_id = config.eos_token_id = 0
    return GPT2LMHeadModel(config)


class Trainer:
    """Everything that decides the next step: the model, the optimizer, the schedule and chance."""

    def __init__(self):
        random.seed(0), numpy.random.seed(0), torch.manual_seed(0)
        self.model = new_model()
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-3)
        warm_up = lr_scheduler.LinearLR(self.optimizer, start_factor=0.1, total_iters=4)
        decay = lr_scheduler.MultiStepLR(self.optimizer, milestones=[4, 10], gamma=0.5)
        self.scheduler = lr_scheduler.SequentialLR(self.optimizer, [warm_up, decay], [4])
        self.step = 0

    def train_step(self):
        tokens = torch.from_numpy(numpy.random.randint(256, size=(4, random.randint(8, 32))))
        self.model(tokens, labels=tokens).loss.backward()
        self.optimizer.step()
        self.scheduler.step()
        self.optimizer.zero_grad()
        self.step += 1

    def state_dict(self):
        return {
            "step": self.step,
            "model": self.model.state_dict(),
            "optimizer": self.optimizer.state_dict(),
            "scheduler": self.scheduler.state_dict(),
            "random": [random.getstate(), numpy.random.get_state(), torch.get_rng_state()],
        }

    def load_state_dict(self, state):
        self.step = state["step"]
        self.model.load_state_dict(state["model"])
        self.optimizer.load_state_dict(state["optimizer"])
        self.scheduler.load_state_dict(state["scheduler"])
        python_state, numpy_state, torch_state = state["random"]
        random.setstate(python_state)
        numpy.random.set_state(numpy_state)
        torch.set_rng_state(torch_state)


def train(trainer, folder, steps, **options):
    """Train up to step `steps`, from the last step in `folder` if it has one."""
    with aiotensor.sync.CheckpointManager(folder, keep=3, **options) as run:
        if run.latest() is not None:
            trainer.load_state_dict(run.load())
        while trainer.step < steps:
            trainer.train_step()
            run.save(trainer.state_dict(), step=trainer.step)


if __name__ == "__main__":
    train(Trainer(), sys.argv[1], int(sys.argv[2]))
