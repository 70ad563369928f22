"""Training runs: a folder with a checkpoint for each step. See docs/training-runs.md.

    manager     `CheckpointManager`, which checks the arguments and keeps the calls in order.
    save_queue  The background saves, and the errors that no call has raised yet.
    writing     How a step is copied and written, whole or as a delta.
    reading     Which step a load takes, and what it says if that step is deleted or damaged.
    folder      What a run keeps in its folder, and how steps are listed, added and removed.
    ranks       Saving and loading on a process group. It imports torch.

The package may import `distributed`, `api` and the layers below them.
"""
