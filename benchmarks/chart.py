"""Draws the README's bar chart of load times."""

from matplotlib.figure import Figure

from benchmarks.results import ScenarioResult

_LABELS = {
    "file": "File, cached",
    "cold": "File, not cached",
    "encrypted": "File, encrypted",
    "http": "HTTP",
    "capped": "HTTP, 50 MB/s a connection",
    "https": "HTTPS",
    "s3": "S3 (MinIO)",
    "redis": "Redis",
    "small": "30,000 tensors of 4 KiB",
}


def draw(results: list[ScenarioResult], path: str) -> None:
    """Write an image that compares each charted scenario's first case with its fastest peer."""
    by_name = {result.scenario.name: result for result in results}
    shown = {label: by_name[name] for name, label in _LABELS.items() if name in by_name}
    figure = Figure(figsize=(8, 1.2 + 0.5 * len(shown)), layout="constrained")
    axes = figure.subplots()
    for row, result in enumerate(shown.values()):
        ours, peer = result.rows[0], result.fastest("peer")
        assert peer, "the chart needs the peers to have run"
        our_bar = axes.barh(row - 0.2, ours.median_seconds, 0.38, color="#1565c0")
        peer_bar = axes.barh(row + 0.2, peer.median_seconds, 0.38, color="#b0b7bd")
        speedup = peer.median_seconds / ours.median_seconds
        axes.bar_label(our_bar, [f"{speedup:.1f}x"], padding=4, weight="bold")
        axes.bar_label(peer_bar, [peer.case.name.partition(",")[0]], padding=4, color="#555555")
    axes.set_yticks(range(len(shown)), list(shown))
    axes.invert_yaxis()
    axes.margins(x=0.17, y=0.02)
    axes.set_xlabel("Seconds to load 1 GB (small tensors: 0.12 GB). Shorter is better")
    axes.spines[["top", "right"]].set_visible(False)
    names = ["aiotensor, verified", "fastest peer, checksums off"]
    figure.legend([our_bar, peer_bar], names, loc="outside upper center", ncols=2, frameon=False)
    figure.savefig(path, dpi=100)
