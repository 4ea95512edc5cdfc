"""Multirun: one run for each combination of the values in Hydra's sweep syntax."""

import logging
import re
from collections.abc import Sequence
from itertools import product
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from facetrain.configuration.compose import get_override_key, is_path_key
from facetrain.configuration.schema import TrainConfig, parse_config
from facetrain.core.errors import FacetrainError, get_first_line
from facetrain.storage.run_directory import RunDirectory, create_timestamped_directory
from facetrain.training.callbacks.signals import TrainingInterrupted
from facetrain.training.config_resolution import copy_auto_values, resolve_config
from facetrain.training.distributed import DistributedContext
from facetrain.training.run import build_checked_procedure, resume_run, start_run
from facetrain.training.stored_config import read_resumed_config

log = logging.getLogger(__name__)

MAX_NAME_LENGTH = 80


def expand_sweep(overrides: Sequence[str]) -> list[list[str]]:
    """Return each job's overrides; the last key varies fastest. A comma in a path does not separate values."""
    return [list(job) for job in product(*map(_expand_override, overrides))]


def _expand_override(text: str) -> list[str]:
    if is_path_key(get_override_key(text)):
        return [text]
    try:
        override = OverridesParser.create().parse_override(text)
        key = override.get_key_element()
        if override.is_sweep_override():
            return [f"{key}={value}" for value in override.sweep_string_iterator()]
    except HydraException as error:
        raise FacetrainError(f"cannot sweep {text}: {get_first_line(error)}; write it like seed=0,1,2") from error
    return [text]


def run_sweep(overrides: Sequence[str], config_directories: Sequence[Path] = ()) -> Path:
    """Run or resume each job in a subdirectory of `run_dir`, and return that. A failed job stops no other."""
    if DistributedContext.from_environment().world_size > 1:
        raise FacetrainError("a sweep runs in one process; start it without torchrun or srun, or launch each job")
    jobs = expand_sweep(overrides)
    configs = [parse_config(resolve_config(job, config_directories)) for job in jobs]
    for config in configs:
        build_checked_procedure(config)  # an invalid job must fail before any job trains
    sweep_directory = Path(configs[0].run_dir or create_timestamped_directory("sweep"))
    common_overrides, failed_names = set(jobs[0]).intersection(*jobs), []
    for job_index, (job, config) in enumerate(zip(jobs, configs, strict=True)):
        varied_overrides = [override for override in job if override not in common_overrides]
        name = re.sub(r"[^\w.]+", "-", "_".join([str(job_index), *varied_overrides]))[:MAX_NAME_LENGTH].rstrip("-.")
        run = RunDirectory(sweep_directory / name)
        log.info("Job %d of %d: %s", job_index + 1, len(jobs), " ".join(varied_overrides))
        try:
            if not run.is_started:
                start_run(config.to_dict() | {"run_dir": str(run.path)})
            elif _matches_stored_config(run, config):
                resume_run(run.path)
            else:
                raise FacetrainError(f"{run.path} has a run with another config; choose another run_dir")
        except TrainingInterrupted:
            log.warning("To resume the whole sweep, repeat the command with run_dir=%s", sweep_directory)
            raise
        except FacetrainError as error:
            log.warning("%s", error)
            failed_names.append(name)
    if failed_names:
        raise FacetrainError(
            f"{len(failed_names)} of {len(jobs)} jobs in {sweep_directory} failed: {', '.join(failed_names)}"
        )
    log.info("Compare the runs with: facetrain compare %s", sweep_directory)
    return sweep_directory


def _matches_stored_config(run: RunDirectory, config: TrainConfig) -> bool:
    """Whether `run` was started from `config`. Settings that depend on the machine are not compared."""
    stored = read_resumed_config(run)
    ignored_keys: dict[str, Any] = {"run_dir": True, "loader": True, "trainer": {"compile"}}
    return stored.model_dump(exclude=ignored_keys) == copy_auto_values(config, stored).model_dump(exclude=ignored_keys)
