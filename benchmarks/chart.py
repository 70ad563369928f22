"""The README's chart."""

from matplotlib.figure import Figure

from benchmarks.results import Result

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


def draw(results: list[Result], path: str) -> None:
    by_name = {result.scenario.name: result for result in results}
    shown = {label: by_name[name] for name, label in _LABELS.items() if name in by_name}
    figure = Figure(figsize=(8, 1.2 + 0.5 * len(shown)), layout="constrained")
    axes = figure.subplots()
    for row, result in enumerate(shown.values()):
        ours, peer = result.entries[0], result.best("peer")
        assert peer, "the chart needs the peers to have run"
        own = axes.barh(row - 0.2, ours.seconds, 0.38, color="#1565c0")
        other = axes.barh(row + 0.2, peer.seconds, 0.38, color="#b0b7bd")
        axes.bar_label(own, [f"{peer.seconds / ours.seconds:.1f}x"], padding=4, weight="bold")
        axes.bar_label(other, [peer.contender.name.partition(",")[0]], padding=4, color="#555555")
    axes.set_yticks(range(len(shown)), list(shown))
    axes.invert_yaxis()
    axes.margins(x=0.17, y=0.02)
    axes.set_xlabel("Seconds to load 1 GB (small tensors: 0.12 GB). Shorter is better")
    axes.spines[["top", "right"]].set_visible(False)
    names = ["aiotensor, verified", "fastest peer, checksums off"]
    figure.legend([own, other], names, loc="outside upper center", ncols=2, frameon=False)
    figure.savefig(path, dpi=100)
