"""The progress bar, apart so that tqdm is imported only for it."""

from tqdm import tqdm


class ByteBar(tqdm):  # type: ignore[type-arg]
    monitor_interval = 0  # or tqdm starts a thread that outlives the call

    def __init__(self, total: int) -> None:
        super().__init__(total=total, unit="B", unit_scale=True, miniters=1)
