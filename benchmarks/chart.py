"""Draw the README's bar chart of load times from the files that `--json` wrote."""

import argparse
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from benchmarks.results import ScenarioResult, fastest, read_json

_LABELS = {
    "file": "File, cached",
    "cold": "File, not cached",
    "encrypted": "File, encrypted",
    "http": "HTTP",
    "capped": "HTTP, 50 MB/s a connection",
    "uneven": "HTTP, uneven replies",
    "latency": "HTTP, 30 ms away",
    "https": "HTTPS",
    "s3": "S3 (MinIO)",
    "s3-tls": "S3 over TLS",
    "redis": "Redis",
    "real": "SmolLM2, 0.27 GB",
    "small": "30,000 tensors, 0.12 GB",
}
_PANELS = {"": "In an idle process", "-busy": "Beside a busy Python thread"}
_COLORS = {
    "aiotensor, verified": "#1565c0",
    "faster of tensorizer and safetensors": "#8a939b",
    "fastest other library": "#cdd2d6",
}
_BAR_HEIGHT = 0.28


def _draw_bars(axes: Axes, position: int, result: ScenarioResult) -> None:
    """Draw the scenario's first case and two peers, whose labels give their time over ours."""
    ours = result.rows[0]
    others = [row for row in result.peers if not row.is_baseline]
    rows = (ours, fastest(result.baselines), fastest(others))
    for slot, row, color in zip((-1, 0, 1), rows, _COLORS.values(), strict=True):
        if row is None:
            continue
        seconds = row.median_seconds
        bar = axes.barh(position + slot * _BAR_HEIGHT, seconds, _BAR_HEIGHT, color=color)
        if row is ours:
            axes.bar_label(bar, [f"{seconds:.2f} s"], padding=3, size=8, weight="bold")
        else:
            label = f"{row.name.partition(',')[0]}, {seconds / ours.median_seconds:.1f}x"
            axes.bar_label(bar, [label], padding=3, size=8, color="#555555")


def draw(results: list[ScenarioResult], path: Path) -> None:
    """Write an image with idle and busy loads side by side. A scenario's last result is used."""
    by_name = {result.name: result for result in results}
    shown = [name for name in _LABELS if any(name + suffix in by_name for suffix in _PANELS)]
    figure = Figure(figsize=(10, 1.4 + 0.55 * len(shown)), layout="constrained")
    panels = figure.subplots(ncols=len(_PANELS), sharey=True)
    for axes, (suffix, title) in zip(panels, _PANELS.items(), strict=True):
        for position, name in enumerate(shown):
            if result := by_name.get(name + suffix):
                _draw_bars(axes, position, result)
        axes.set_title(title)
        axes.margins(x=0.35, y=0.02)
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].set_yticks(range(len(shown)), [_LABELS[name] for name in shown])
    panels[0].invert_yaxis()
    figure.supxlabel("Seconds to load 1 GB, or the size given. Shorter is better", size=10)
    legend = [Patch(color=color, label=label) for label, color in _COLORS.items()]
    figure.legend(handles=legend, loc="outside upper center", ncols=len(legend), frameon=False)
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.chart", description=__doc__)
    parser.add_argument("image", type=Path, help="the image file to write")
    parser.add_argument("results", type=Path, nargs="+", help="JSON files; a later one wins")
    arguments = parser.parse_args()
    draw([result for path in arguments.results for result in read_json(path)], arguments.image)


if __name__ == "__main__":
    main()
