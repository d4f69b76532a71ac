"""Draw time against classes, batch and matrix size, from the JSON of benchmark suites."""

import argparse
import json
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

_CATEGORICAL = ("categorical sample", "score and gradient")
_MATRICES = ("cholesky", "logdet and gradient", "eigh")
# For each picture: its works, the axis of the shape that varies, the fixed one, and a label.
_PICTURES = {
    "classes": (_CATEGORICAL, 1, (0, 256), "classes, in 256 rows"),
    "batch": (_CATEGORICAL, 0, (1, 18), "rows of 18 classes"),
    "matrices": (_MATRICES, 1, (0, 4096), "size, of 4096 matrices"),
}


def _draw(ax: Axes, rows: dict[int, dict[str, Any]]) -> None:
    # Two suites may hold nearly the same size, and their labels would overlap.
    sizes = [n for n in sorted(rows) if not any(m < n < 1.1 * m for m in rows)]
    styles = {"policysample": "o-", "fastest plain JAX": "s-", "memory floor": "k:"}
    for label, style in styles.items():
        names = {"policysample": "ours", "memory floor": "floor"}
        figures = (rows[n]["contenders"][names.get(label, rows[n]["fastest_peer"])] for n in sizes)
        ax.loglog(sizes, [x["microseconds"] for x in figures], style, label=label, markersize=4)
    ax.set_xticks(sizes, map(str, sizes))
    ax.set_xticks([], minor=True)
    ax.grid(alpha=0.3)


def main() -> None:
    """Write one PNG for each picture, from the batched float32 rows."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.plots", description=__doc__)
    parser.add_argument("folder", type=Path, help="where the pictures go")
    parser.add_argument("results", type=Path, nargs="+", help="files from --json")
    options = parser.parse_args()
    rows = [row for path in options.results for row in json.loads(path.read_text())["rows"]]
    rows = [r for r in rows if r["call"] == "batched" and r["shape"].replace(" x ", "").isdigit()]
    for name, (works, varies, (axis, fixed), label) in _PICTURES.items():
        figure = Figure(figsize=(3.6 * len(works), 2.8), layout="constrained")
        for ax, work in zip(figure.subplots(1, len(works)), works, strict=True):
            shaped = (
                (list(map(int, r["shape"].split(" x "))), r) for r in rows if r["work"] == work
            )
            _draw(ax, {shape[varies]: row for shape, row in shaped if shape[axis] == fixed})
            ax.set(title=work, xlabel=label)
        figure.axes[0].set_ylabel("microseconds")
        figure.axes[0].legend(fontsize="small")
        figure.savefig(options.folder / f"{name}.png", dpi=100)


if __name__ == "__main__":
    main()
