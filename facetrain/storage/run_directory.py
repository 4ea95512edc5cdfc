"""The files of a run. No other module names them."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime
from itertools import count
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from facetrain.core.errors import FacetrainError, get_first_line
from facetrain.core.file_io import write_file
from facetrain.core.parsing import read_yaml
from facetrain.storage.migrations import migrate_run_config


class _RunFile:
    """A file name as a class attribute, and that file's path as an instance attribute."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __get__(self, run: "RunDirectory | None", owner: type) -> Path:
        return Path(self.name) if run is None else run.path / self.name


@dataclass(frozen=True)
class RunDirectory:
    """A training run's directory. A bundled model and an evaluation's output hold a subset of the same files."""

    path: Path

    config = _RunFile("config.yaml")
    lock = _RunFile(".lock")
    provenance = _RunFile("provenance.json")
    logs = _RunFile("logs")
    wandb_id = _RunFile("wandb_id.txt")
    start_checkpoint = _RunFile("start.ckpt")
    best_checkpoint = _RunFile("best.ckpt")
    last_checkpoint = _RunFile("last.ckpt")
    cascade_stages = _RunFile("stages.npz")
    cascade = _RunFile("detector.json")
    float_model = _RunFile("model.onnx")
    int8_model = _RunFile("model_int8.onnx")
    split = _RunFile("split.json")
    training_images = _RunFile("training_images.json")
    held_out_names = _RunFile("val.txt")
    data_problems = _RunFile("data_problems.txt")
    loss_plot = _RunFile("losses.png")
    validation_plot = _RunFile("checks.png")
    curve_plot = _RunFile("curves.png")
    matches = _RunFile("matches.npz")
    metrics = _RunFile("metrics.json")

    @property
    def is_started(self) -> bool:
        return self.config.is_file()

    @property
    def is_finished(self) -> bool:
        """`metrics` is the last file that a run writes."""
        return self.metrics.is_file()

    def read_config(self) -> dict[str, Any]:
        """Return the stored config at the current version. Its `_target_` values are not checked."""
        try:
            return migrate_run_config(read_yaml(self.config), self.config)
        except (TypeError, KeyError, AttributeError) as error:
            raise FacetrainError(f"{self.config} is damaged ({get_first_line(error)}); restore it") from error

    def check_unused(self) -> None:
        """Raise `FacetrainError` unless the directory is absent or empty."""
        if self.path.exists() and not (self.path.is_dir() and set(self.path.iterdir()) <= {self.lock}):
            raise FacetrainError(f"{self.path} is in use; choose another run_dir, or continue with resume={self.path}")

    @contextmanager
    def acquire_lock(self) -> Iterator["RunDirectory"]:
        """Exclude other training processes, and delete the partial files that a killed one left."""
        try:
            lock = FileLock(self.lock).acquire(blocking=False)
        except Timeout as error:
            raise FacetrainError(f"another process is training in {self.path}; stop it first") from error
        with lock:
            for partial_path in self.path.glob(".*.part"):
                partial_path.unlink()
            yield self


@contextmanager
def create_run_directory(path: str | None, name: str, config: dict[str, Any]) -> Iterator[RunDirectory]:
    """Lock the unused directory `path`, by default a new one for the model `name`, and store `config` in it."""
    import yaml  # facetrain-inference imports this module, and has no PyYAML

    run = RunDirectory(Path(path) if path else create_timestamped_directory(name))
    run.path.mkdir(parents=True, exist_ok=True)
    with run.acquire_lock():
        run.check_unused()
        write_file(run.config, yaml.safe_dump(config, sort_keys=False, allow_unicode=True))
        yield run


def create_timestamped_directory(name: str) -> Path:
    """Create `output/NAME-DATE-TIME`, with a numeric suffix if that exists."""
    stem = f"{Path(name).name}-{datetime.now():%Y%m%d-%H%M%S}"
    for attempt in count(1):
        with suppress(FileExistsError):
            (directory := Path("output", stem if attempt == 1 else f"{stem}-{attempt}")).mkdir(parents=True)
            break
    return directory
