"""The config sections that `init=` and `from_run=` take from stored weights and runs."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from facetrain.configuration.compose import Config, apply_overrides, check_targets, compose_config, get_override_key
from facetrain.core.errors import FacetrainError
from facetrain.core.parsing import read_yaml
from facetrain.models.checkpoints import LoadedNetwork
from facetrain.storage.run_directory import RunDirectory
from facetrain.training.stored_config import read_trusted_config

OBJECTIVE_GROUPS = ("assigner", "class_loss", "box_loss")  # `objective` interpolates these
SECTIONS = ("model", "inference", "objective", "augment")
REPLACEABLE_GROUPS = ("data", "augment", "optim", "trainer", "logger", *OBJECTIVE_GROUPS)  # with `from_run`
FIXED_KEYS = ("model", "experiment", "backbone", "landmarks")  # each affects several stored sections


def inherit_run_config(run: RunDirectory, overrides: Sequence[str], config_dirs: Sequence[Path] = ()) -> Config:
    """Return the config of a new run that repeats `run`, with `overrides` applied."""
    keys = set(map(get_override_key, overrides))
    if fixed_keys := sorted(keys.intersection(FIXED_KEYS)):
        raise FacetrainError(f"--from_run keeps the run's {fixed_keys[0]}; to change it, omit --from_run")
    stored = read_trusted_config(run)
    config: Config = stored | {"run_dir": None, "class_names": []}
    if keys & {"budget", "steps"}:
        config |= {"budget": None, "steps": None}
    if "optim.optimizer.lr" in keys:
        config["init_rate"] = 1.0  # as in `compose_config`
    group_overrides = [override for override in overrides if get_override_key(override) in REPLACEABLE_GROUPS]
    if group_overrides:
        composed = compose_config([f"landmarks={stored['landmarks']}", *group_overrides], config_dirs)
        for group in keys.intersection(REPLACEABLE_GROUPS):
            parent = config["objective"] if group in OBJECTIVE_GROUPS and config["objective"] else config
            parent[group] = composed[group]
        if "data" in keys:
            config["benchmark"] = composed["benchmark"]
    return _apply_value_overrides(config, [override for override in overrides if override not in group_overrides])


def is_section_override(override: str) -> bool:
    """Whether `override` sets a value inside a section that `inherit_sections` replaces."""
    section, separator, _ = get_override_key(override).partition(".")
    return bool(separator) and section in (*SECTIONS, *OBJECTIVE_GROUPS)


def inherit_sections(
    requested: Config, default: Config, initial: LoadedNetwork, checkpoint_path: Path, overrides: Sequence[str]
) -> Config:
    """Return `requested` with the network of `initial`, and the settings that must match that network.

    The precedence is: value overrides, then selected groups and the experiment, then stored values, then defaults.

    Args:
        requested: Composed from all `overrides` except the section overrides.
        default: Composed from the model name and the landmarks of `initial` alone.
    """
    keys = set(map(get_override_key, overrides))
    sections = {name: requested[name] for name in SECTIONS}
    sections["model"] = _merge_changes(initial.config, default["model"], requested["model"])
    if "backbone" in keys:
        sections["model"] = sections["model"] | {"backbone": requested["model"].get("backbone")}
    if "experiment" not in keys:
        sections["inference"] = {name: getattr(initial.spec, name) for name in requested["inference"]}
        selected = {group: requested[group] for group in OBJECTIVE_GROUPS if group in keys}
        sections["objective"] = (
            _read_objective(checkpoint_path, initial, selected) or requested["objective"]
        ) | selected
        sections["augment"] = _align_batches(requested["augment"], initial.network.stride)
    return requested | _apply_value_overrides(sections, list(filter(is_section_override, overrides)))


def _apply_value_overrides(config: Config, overrides: Sequence[str]) -> Config:
    """As `apply_overrides`, for a config whose `objective` holds resolved copies of the `OBJECTIVE_GROUPS`."""
    config = apply_overrides(config, list(map(_qualify_override, overrides)))
    return config | {key: node for key, node in (config["objective"] or {}).items() if key in OBJECTIVE_GROUPS}


def _merge_changes(stored: Any, default: Any, requested: Any) -> Any:
    """Three-way merge: return `stored` with the changes from `default` to `requested`."""
    if requested == default:
        return stored
    if not all(isinstance(node, dict) for node in (stored, default, requested)):
        return requested
    if requested.get("_target_") not in (stored.get("_target_"), default.get("_target_")):
        return requested
    changed_keys = [key for key in requested if requested[key] != default.get(key)]
    return stored | {key: _merge_changes(stored.get(key), default.get(key), requested[key]) for key in changed_keys}


def _read_objective(checkpoint_path: Path, initial: LoadedNetwork, selected_groups: Config) -> Config | None:
    """Return the objective of the checkpoint's run without `selected_groups`, or None outside a run directory."""
    run = RunDirectory(checkpoint_path.parent)
    config = read_yaml(run.config) if run.is_started else None  # the file may belong to another program
    if not (isinstance(config, dict) and config.get("name") == initial.spec.origin.get("model")):
        return None
    if not isinstance(config.get("objective"), dict):
        raise FacetrainError(f"{run.config} has no objective section; restore it")
    objective = {key: node for key, node in run.read_config()["objective"].items() if key not in selected_groups}
    check_targets(objective, run.config, ["facetrain.objectives"])
    return objective


def _align_batches(augment: Config, stride: int) -> Config:
    """Round each batch's side up to a multiple of `stride` and of its tile counts."""
    batches = []
    for batch in augment["batches"]:
        multiple = math.lcm(stride, *batch.get("tiles", ()))
        batches.append(batch | {"side": math.ceil(batch["side"] / multiple) * multiple})
    return augment | {"batches": batches}


def _qualify_override(override: str) -> str:
    """Rewrite `assigner.top_k=3` as `objective.assigner.top_k=3`; likewise for the other `OBJECTIVE_GROUPS`."""
    group = get_override_key(override).partition(".")[0]
    return override.replace(group, f"objective.{group}", 1) if group in OBJECTIVE_GROUPS else override
