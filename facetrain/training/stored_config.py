"""Reading a run's stored config, to resume or repeat the run."""

from collections.abc import Sequence

import yaml

from facetrain.configuration.compose import Config, check_targets, get_override_key, is_path_key, set_path
from facetrain.configuration.schema import TrainConfig, parse_config
from facetrain.core.errors import FacetrainError, get_first_line
from facetrain.storage.run_directory import RunDirectory

TRUSTED_PACKAGES = (
    *(f"facetrain.{package}" for package in ("data", "datasets", "evaluation", "models", "objectives", "training")),
    "facetrain.inference.cascades",
    "facetrain.loading.proposers",
    "torch.optim",
    "lightning.pytorch.loggers",
)
STRATEGIES = {"trainer=ddp": "ddp", "trainer=default": "auto"}


def read_trusted_config(run: RunDirectory) -> Config:
    """Return the stored config, or raise `FacetrainError` if it names a class outside `TRUSTED_PACKAGES`."""
    if not run.is_started:
        raise FacetrainError(f"{run.path} has no {run.config.name}; name a run directory")
    config = run.read_config()
    check_targets(config, run.config, TRUSTED_PACKAGES)
    return config


def read_resumed_config(run: RunDirectory, overrides: Sequence[str] = ()) -> TrainConfig:
    """`overrides` may change only what depends on the machine: paths, `trainer` and `loader`."""
    config = read_trusted_config(run)
    try:
        for override in overrides:
            key, value = get_override_key(override), override.partition("=")[2]
            section, _, name = key.partition(".")
            if is_path_key(key) and key != "run_dir" and _has_path(config, key):
                set_path(config, key, value)
            elif override in STRATEGIES:
                config["trainer"]["strategy"] = STRATEGIES[override]
            elif section in ("trainer", "loader") and name:
                config[section][name] = yaml.safe_load(value)
            else:
                raise FacetrainError(f"a resumed run keeps its {key}; to fine-tune with changes, use init={run.path}")
    except (yaml.YAMLError, TypeError, KeyError) as error:
        raise FacetrainError(f"cannot apply {override} to {run.config}: {get_first_line(error)}") from error
    return parse_config(config | {"run_dir": str(run.path)})


def _has_path(config: Config, key: str) -> bool:
    """A resumed run may relocate a path, but may not gain a teacher or a dataset."""
    section, *names = key.split(".")
    return section == "data" or (names[0] in config[section] if names else bool(config[section]))
