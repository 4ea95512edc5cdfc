"""`facetrain.train_model`. Importing this module does not import torch."""

import logging
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from facetrain.core.errors import require_full_install
from facetrain.core.parsing import read_json
from facetrain.storage.run_directory import RunDirectory


@dataclass(frozen=True)
class TrainingRun:
    """A finished run."""

    directory: Path

    @property
    def metrics(self) -> dict[str, Any]:
        """The content of `metrics.json`."""
        return read_json(RunDirectory(self.directory).metrics)

    @property
    def weights(self) -> Path:
        """The best checkpoint, or a cascade's `detector.json`."""
        run = RunDirectory(self.directory)
        return run.best_checkpoint if run.best_checkpoint.exists() else run.cascade


def train_model(
    overrides: Sequence[str] | str = (),
    *,
    run_directory: str | os.PathLike[str] | None = None,
    config_directories: Sequence[str | os.PathLike[str]] = (),
    verbose: bool = False,
) -> TrainingRun:
    """Train a detector, then score and export it, as `facetrain train` does.

    Args:
        overrides: The command's `KEY=VALUE` arguments, `resume=RUN_DIRECTORY` and `from_run=RUN_DIRECTORY` included.
            A string is a single override.
        run_directory: Must be new or empty. Default: a new directory under `output/`.
        config_directories: Directories with more config groups.
        verbose: Print the progress and the warnings. They always go to the `facetrain` logger.
    """
    require_full_install("training")
    from facetrain.configuration.compose import parse_path
    from facetrain.training.config_resolution import resolve_config
    from facetrain.training.run import resume_run, start_run

    overrides = [overrides] if isinstance(overrides, str) else list(overrides)
    if run_directory is not None:
        overrides.append(f"run_dir={os.fspath(run_directory)}")
    resume_overrides = [override for override in overrides if override.startswith("resume=")]
    overrides = [override for override in overrides if override not in resume_overrides]
    with _attach_log_handler(verbose):
        if resume_overrides:
            return TrainingRun(resume_run(parse_path(resume_overrides[-1].removeprefix("resume=")), overrides))
        return TrainingRun(start_run(resolve_config(overrides, list(map(Path, config_directories)))))


@contextmanager
def _attach_log_handler(verbose: bool) -> Iterator[None]:
    """Without any handler, `logging` would print warnings to standard error."""
    logger = logging.getLogger("facetrain")
    handler, previous_level = logging.StreamHandler(sys.stdout) if verbose else logging.NullHandler(), logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO if verbose else previous_level)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(previous_level)
