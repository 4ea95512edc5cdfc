"""Creating, resuming or joining a study in Optuna's storage."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import optuna
from filelock import FileLock
from optuna.storages.journal import JournalFileBackend, JournalFileOpenLock, JournalStorage
from optuna.trial import FrozenTrial, TrialState

from facetrain.configuration.compose import get_override_key, is_path_key
from facetrain.configuration.schema import parse_config
from facetrain.core.errors import FacetrainError, get_first_line
from facetrain.search.annealing import AnnealingSampler
from facetrain.search.report import write_report
from facetrain.search.spaces import SearchSpace
from facetrain.search.trials import CostLimits, TrialObjective
from facetrain.training.config_resolution import resolve_config
from facetrain.training.run import build_checked_procedure

JOURNAL_NAME = "study.log"
DEFAULT_BUDGET = "budget=2m"
RESERVED_KEYS = ("model", "experiment", "run_dir", "hold_out", "init", "resume", "from_run")
MAX_CONSECUTIVE_PRUNED = 60


def run_search(
    space: SearchSpace,
    limits: CostLimits,
    overrides: Sequence[str],
    output_directory: Path,
    trial_count: int,
    sampler: str = "annealing",
    storage: str | None = None,
    seed: int = 0,
) -> optuna.Study:
    """Run trials until all workers together have trained `trial_count` candidates."""
    keys = set(map(get_override_key, overrides))
    if reserved_keys := [key for key in RESERVED_KEYS if key in keys]:
        raise FacetrainError(f"the search sets {reserved_keys[0]} itself; omit it")
    overrides = [*overrides, *([] if {"budget", "steps"} & keys else [DEFAULT_BUDGET])]
    build_checked_procedure(parse_config(resolve_config([f"model={space.base}", *overrides])))
    study = _open_study(space, _describe_settings(space, limits, overrides), output_directory, storage)
    objective = TrialObjective(space, limits, overrides, output_directory)
    while len(study.get_trials(False, (TrialState.COMPLETE,))) < trial_count:
        # The seed depends on the study's length, so that a resumed or concurrent worker repeats no sample.
        tpe_sampler = optuna.samplers.TPESampler(seed=(seed * 1_000_003 + len(study.get_trials(False))) % 2**32)
        study.sampler = AnnealingSampler(space, seed) if sampler == "annealing" else tpe_sampler
        study.optimize(objective, n_trials=1)
        latest_trials = study.get_trials(False)[-MAX_CONSECUTIVE_PRUNED:]
        if sum(trial.state == TrialState.PRUNED for trial in latest_trials) == MAX_CONSECUTIVE_PRUNED:
            raise FacetrainError(
                f"{MAX_CONSECUTIVE_PRUNED} candidates in a row were duplicates or over a limit; "
                "raise the limits or enlarge the space"
            )
        write_report(study, space, output_directory)
    write_report(study, space, output_directory)
    return study


def _describe_settings(space: SearchSpace, limits: CostLimits, overrides: Sequence[str]) -> dict[str, Any]:
    """Return what every worker of a study must agree on, as the storage returns it. These keys are stored."""
    settings = {
        "space": {"base": space.base, "choices": space.choices, "start": space.start, "model": space.model},
        "bounds": {
            "frame": limits.frame_size,
            "runtime": limits.runtime,
            "milliseconds": limits.max_milliseconds,
            "ratio": limits.max_latency_ratio,
            "mmacs": limits.max_mmacs,
        },
        "recipe": sorted(
            override
            for override in overrides
            if not (is_path_key(key := get_override_key(override)) or key.startswith("loader."))
        ),
    }
    return json.loads(json.dumps(settings))


def _open_study(space: SearchSpace, settings: dict[str, Any], directory: Path, storage: str | None) -> optuna.Study:
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    directory.mkdir(parents=True, exist_ok=True)
    with FileLock(directory / ".lock"):
        try:
            study = optuna.create_study(
                storage=storage or _open_journal(str(directory / JOURNAL_NAME)),
                study_name=directory.resolve().name if storage else "search",
                directions=["maximize", "minimize"],
                load_if_exists=True,
            )
        except Exception as error:  # each database driver has its own exception classes
            raise FacetrainError(f"cannot open the study ({get_first_line(error)}); check the storage") from error
        if "terms" not in study.user_attrs:
            study.set_user_attr("terms", settings)
        for name, stored in study.user_attrs["terms"].items():
            if stored != settings[name]:
                raise FacetrainError(
                    f"the study in {directory} has another {name}, {stored}; repeat it, or change --output"
                )
        if all(trial.state == TrialState.FAIL for trial in study.get_trials(False) if _is_start(trial, space)):
            study.enqueue_trial(space.start_tokens)
    return study


def _open_journal(path: str) -> JournalStorage:
    """Optuna's default lock creates a symbolic link, which Windows denies to an unprivileged user."""
    return JournalStorage(JournalFileBackend(path, JournalFileOpenLock(path)))


def _is_start(trial: FrozenTrial, space: SearchSpace) -> bool:
    return space.start_tokens in (trial.params, trial.system_attrs.get("fixed_params"))
