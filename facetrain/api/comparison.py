"""`facetrain.compare_runs`."""

import os
from collections.abc import Iterable
from pathlib import Path

from facetrain.core.errors import FacetrainError
from facetrain.evaluation.comparison import compare_directories, find_scored_directories
from facetrain.evaluation.reporting.run_comparison import Comparison


def compare_runs(runs: Iterable[str | os.PathLike[str]] | str | os.PathLike[str]) -> Comparison:
    """Compare results on the same images, as `facetrain compare` does. Runs that differ only in seed share a row.

    Args:
        runs: Run directories, sweep directories, or output directories of `evaluate_model`. The first is the baseline.
    """
    paths = [Path(runs)] if isinstance(runs, str | os.PathLike) else list(map(Path, runs))
    if not paths:
        raise FacetrainError("runs is empty; name at least one directory")
    return compare_directories(find_scored_directories(paths))
