"""A training loop that saves in the background, and resumes bit for bit.

python -m examples.training CHECKPOINT_URL STEPS
"""

import sys
from contextlib import suppress

import torch
from torch import nn

import aiotensor

SAVE_EVERY = 5


def train(url, steps):
    """Train up to step `steps`, resuming from the checkpoint at `url` if there is one."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 32), nn.BatchNorm1d(32), nn.Dropout(0.2), nn.Linear(32, 1))
    optimizer = torch.optim.AdamW(model.parameters())
    completed_steps, pending_save = 0, None
    with suppress(aiotensor.NotFoundError):
        state = aiotensor.sync.load(url)
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
        torch.set_rng_state(state["random"])
        completed_steps = state["step"]

    for step in range(completed_steps + 1, steps + 1):
        inputs = torch.randn(16, 8)
        optimizer.zero_grad()
        nn.functional.mse_loss(model(inputs), inputs.sum(1, keepdim=True)).backward()
        optimizer.step()
        if step % SAVE_EVERY == 0:
            if pending_save:
                # Waiting keeps the saves in order, and raises if the previous one failed.
                pending_save.wait()
            state = {
                "model": model.state_dict(),
                "optimizer": optimizer.state_dict(),
                "random": torch.get_rng_state(),
                "step": step,
            }
            pending_save = aiotensor.sync.start_save(state, url)
    if pending_save:
        pending_save.wait()
    return model


if __name__ == "__main__":
    train(sys.argv[1], int(sys.argv[2]))
