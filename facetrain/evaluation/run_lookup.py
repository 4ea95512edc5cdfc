"""Finding runs: the default weights of a command, and the run that a model file came from."""

from pathlib import Path
from typing import Any

from facetrain.core.errors import FacetrainError, get_first_line
from facetrain.core.parsing import read_json, read_yaml
from facetrain.evaluation.training_history import TrainingHistory, read_runs
from facetrain.storage import model_zoo
from facetrain.storage.run_directory import RunDirectory

OUTPUT_ROOT = Path("output")
ORIGIN_KEYS = ("model", "training_images", "seed", "init", "teacher")  # equal in all model files of a run


def read_run_metrics(directory: Path) -> dict[str, Any]:
    """Return the `metrics.json` of a finished run; empty for any other directory."""
    try:
        metrics = read_json(RunDirectory(directory).metrics)
        return metrics if "model" in metrics["protocol"]["origin"] else {}
    except (FacetrainError, KeyError, TypeError):
        return {}


def read_training_history(weights_path: Path, origin: dict[str, Any]) -> TrainingHistory:
    """Return the history of the run that holds `weights_path`. A copy elsewhere is traced by its spec's `origin`."""
    if weights_path.is_relative_to(model_zoo.DIRECTORY):
        return TrainingHistory()
    if (runs := read_runs(weights_path)) or "training_images" not in origin:
        return TrainingHistory(runs)
    for directory, run_origin in _find_finished_runs().items():
        if all(run_origin.get(key) == origin.get(key) for key in ORIGIN_KEYS):
            runs += read_runs(directory)
    return TrainingHistory(runs, [origin["training_images"]])


def find_default_weights(model: str | None = None) -> Path:
    """Return the newest finished run on real data under `output/`, else a bundled model; of `model`, if set."""
    for directory, origin in _find_finished_runs().items():
        if not origin.get("demo") and model in (None, origin["model"]):
            return directory
    if (name := model or model_zoo.DEFAULT_MODEL) in (entry.name for entry in model_zoo.read_manifest()):
        return model_zoo.DIRECTORY / name
    raise FacetrainError(f"{OUTPUT_ROOT}/ holds no finished run of {model} on real data; name weights with -w")


def read_model_name(config_path: Path) -> str:
    """Return the model of a run's `config.yaml`, of an experiment's YAML, or of a model's."""
    content = read_yaml(config_path)
    try:
        choices = [entry.get("override /model") for entry in content.get("defaults", []) if isinstance(entry, dict)]
        return content.get("name") or next(filter(None, choices), config_path.stem)
    except (AttributeError, TypeError) as error:
        raise FacetrainError(
            f"{config_path} is not a config ({get_first_line(error)}); name a model's or a run's YAML"
        ) from error


def _find_finished_runs() -> dict[Path, dict[str, Any]]:
    """Return the `origin` of each finished run under `output/`, by directory, newest first."""
    metrics = {path.parent: read_run_metrics(path.parent) for path in OUTPUT_ROOT.rglob(RunDirectory.config.name)}
    directories = sorted(filter(metrics.get, metrics), key=lambda path: -RunDirectory(path).metrics.stat().st_mtime)
    return {directory: metrics[directory]["protocol"]["origin"] for directory in directories}
