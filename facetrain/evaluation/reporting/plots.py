"""Figures, drawn without pyplot, so they need no display and no global state."""

import io
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from facetrain.core.file_io import write_file
from facetrain.evaluation.benchmarks.base import Curve

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@contextmanager
def open_chart(path: Path, title: str, labels: tuple[str, str]) -> Iterator["Axes"]:
    """Yield axes, and save their figure to `path` as a PNG when the block ends."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6.4, 4.8), dpi=110)
    axes = figure.add_axes((0.11, 0.11, 0.85, 0.81))
    axes.set_title(title, parse_math=False, fontsize=11, y=1.0)
    axes.set(xlabel=labels[0], ylabel=labels[1])
    axes.grid(alpha=0.3)
    yield axes
    content = io.BytesIO()
    figure.savefig(content, format="png", pil_kwargs={"compress_level": 3})
    write_file(path, content.getvalue())


def plot_curves(path: Path, title: str, labels: tuple[str, str], x_limit: float, curves: Sequence[Curve]) -> None:
    with open_chart(path, title, labels) as axes:
        for curve in curves:
            axes.plot(curve.x, curve.y, label=curve.label)
        axes.set(xlim=(0, x_limit), ylim=(0, 1.01))
        axes.legend(loc="lower left" if x_limit == 1 else "lower right")
