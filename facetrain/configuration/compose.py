"""Composing configs with Hydra, and instantiating their `_target_` nodes."""

import importlib
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from hydra import compose, initialize_config_dir, initialize_config_module
from hydra.core.config_store import ConfigStore
from hydra.errors import HydraException, InstantiationException
from hydra.utils import instantiate
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from facetrain import configs
from facetrain.core.errors import FacetrainError, get_first_line
from facetrain.storage.migrations import CONFIG_VERSION, VERSION_KEY
from facetrain.storage.model_zoo import resolve_model_name

Config = dict[str, Any]  # plain containers, with every interpolation resolved

CONFIG_DIRECTORY = Path(configs.__path__[0])
WEIGHTS_KEYS = ("init", "teacher", "model.proposer.weights")
PATH_KEYS = re.compile(r"data\.root|run_dir|from_run|init|teacher|unlabelled|mix\.\w+\.root|model\.proposer\.weights")
ALLOW_VARIABLE = "FACETRAIN_ALLOW"


def compose_config(overrides: Sequence[str] = (), config_dirs: Sequence[Path] = ()) -> Config:
    """Compose `train.yaml` with command-line overrides. The result's `name` is the selected model."""
    keys = set(map(get_override_key, overrides))
    search_path = ",".join(f"'file://{directory.resolve()}'" for directory in config_dirs)
    hydra_overrides = ["+" * override.startswith("mix.") + override for override in _exclude_paths(overrides)]
    with _report_composition_errors():
        with initialize_config_dir(str(CONFIG_DIRECTORY), version_base="1.3"):
            composed = compose("train", [*hydra_overrides, f"hydra.searchpath=[{search_path}]"], True)
        name = composed.hydra.runtime.choices.model
        OmegaConf.set_struct(composed, False)
        del composed["hydra"]
        config: Any = OmegaConf.to_container(composed, resolve=True, throw_on_missing=True)
    config["mix"] = {
        label: _compose_mix_entry(label, entry, config["landmarks"], config_dirs)
        for label, entry in config["mix"].items()
    }
    _apply_path_overrides(config, overrides)
    if "budget" in keys and "steps" not in keys:
        config["steps"] = None  # the user's budget replaces an experiment's step count
    if {"optim.optimizer.lr", "experiment"} & keys and "init_rate" not in keys:
        config["init_rate"] = 1.0  # an explicit learning rate is not scaled
    if "experiment" in keys and "retention" not in keys and config["retention"] == "auto":
        config["retention"] = 0.0  # an experiment is a complete recipe
    return {"name": name, VERSION_KEY: CONFIG_VERSION} | config


def apply_overrides(config: Config, overrides: Sequence[str]) -> Config:
    """Return a copy of `config` with value overrides (`a.b=1`, `+a.c=2`, `~a.d`) applied."""
    with _report_composition_errors(), initialize_config_module(__package__, version_base="1.3"):
        ConfigStore.instance().store("facetrain_base", _reject_interpolations(config))
        composed = compose("facetrain_base", _exclude_paths(overrides))
        result: Any = OmegaConf.to_container(composed, resolve=True, throw_on_missing=True)
    _apply_path_overrides(result, overrides)
    return result


@contextmanager
def _report_composition_errors() -> Iterator[None]:
    try:
        yield
    except (HydraException, OmegaConfBaseException, YAMLError) as error:
        detail = " ".join(str(error).split("Config search path")[0].split())
        raise FacetrainError(f"cannot compose the config: {detail}") from error


def _compose_mix_entry(label: str, entry: Any, landmarks: object, config_dirs: Sequence[Path]) -> Config:
    """Expand `{data: FORMAT, weight: W, **settings}` to a weight and a dataset node with those settings."""
    if not (isinstance(entry, dict) and "data" in entry):
        raise _build_mix_format_error(label)
    node = compose_config([f"data={entry['data']}", f"landmarks={landmarks}"], config_dirs)["data"]
    settings = {key: value for key, value in entry.items() if key not in ("data", "weight")}
    return {"weight": entry.get("weight", 1.0), "data": node | settings}


def _build_mix_format_error(label: str) -> FacetrainError:
    return FacetrainError(f"mix.{label} has no format; add one like mix.{label}.data=wider_face")


def get_override_key(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def is_path_key(key: str) -> bool:
    return bool(PATH_KEYS.fullmatch(key))


def _exclude_paths(overrides: Sequence[str]) -> list[str]:
    """Paths bypass Hydra, so that none of their characters is parsed as its syntax."""
    return [override for override in overrides if not is_path_key(get_override_key(override))]


def _apply_path_overrides(config: Config, overrides: Sequence[str]) -> None:
    for override in overrides:
        if is_path_key(key := get_override_key(override)):
            set_path(config, key, override.partition("=")[2])


def _parse_unquoted_path(text: str) -> Path:
    is_quoted = len(text) > 1 and text[0] == text[-1] in "'\""  # Hydra's users quote values
    return Path(text[1:-1] if is_quoted else text).expanduser()


def parse_path(text: str) -> Path:
    """Parse an override's value as an absolute path, so that a run resumes from any working directory."""
    return _parse_unquoted_path(text).absolute()


def _parse_weights_path(text: str) -> Path:
    """As `parse_path`, but a model zoo name stays a name, which is valid wherever the package is installed."""
    path = _parse_unquoted_path(text)
    return path if resolve_model_name(path) != path else path.absolute()


def set_path(config: Config, key: str, text: str) -> None:
    *sections, name = key.split(".")
    if key.startswith("mix."):
        if sections[1] not in config["mix"]:
            raise _build_mix_format_error(sections[1])
        sections.append("data")
    for section in sections:
        if not isinstance(config.get(section), dict):
            raise FacetrainError(f"cannot set {key}: this config has no {section} section; remove the override")
        config = config[section]
    parse = _parse_weights_path if key in WEIGHTS_KEYS else parse_path
    config[name] = None if text in ("", "null") else str(parse(text))


def instantiate_config(node: Config, /, **arguments: Any) -> Any:
    """Call Hydra's `instantiate` without interpolating the node's strings or converting `arguments`."""
    with _report_instantiation_errors(node):
        return instantiate(_reject_interpolations(node), _convert_="all", _partial_=True)(**arguments)


def get_target_class(node: Config) -> type:
    """Import the class that `node` would instantiate."""
    with _report_instantiation_errors(node):
        return instantiate({"_target_": node["_target_"]}, _partial_=True).func


@contextmanager
def _report_instantiation_errors(node: Config) -> Iterator[None]:
    try:
        yield
    except InstantiationException as error:
        if isinstance(cause := error.__cause__, FacetrainError):
            raise cause from None
        if isinstance(cause, ImportError):
            raise FacetrainError(
                f"cannot import a part of the config ({get_first_line(cause.__cause__ or cause)}); "
                "check its _target_, and that your code's directory is on PYTHONPATH"
            ) from error
        detail = " ".join(str(error).split("Set env var")[0].split())
        raise FacetrainError(f"cannot build the config: {detail}") from error
    except (TypeError, ValueError) as error:
        raise FacetrainError(f"cannot build {node['_target_']}: {get_first_line(error)}; check its config") from error


def _reject_interpolations(node: Any) -> Any:
    """Return a copy of `node`. OmegaConf would resolve `${...}` in a string, and could read the environment."""
    if isinstance(node, dict):
        return {key: _reject_interpolations(value) for key, value in node.items()}
    if isinstance(node, list | tuple):
        return [_reject_interpolations(value) for value in node]
    if isinstance(node, str) and "${" in node:
        raise FacetrainError(f"{node!r} contains '${{', which a config value cannot; rename it")
    return node


def check_targets(node: Any, source: object, packages: Sequence[str]) -> None:
    """Reject a stored config unless each `_target_` is a class defined in `packages` or in `FACETRAIN_ALLOW`."""
    allowed_packages = [*packages, *filter(None, os.environ.get(ALLOW_VARIABLE, "").split(","))]

    def is_allowed(module: str) -> bool:
        return any(f"{module}.".startswith(f"{package.strip()}.") for package in allowed_packages)

    for target in (str(child["_target_"]) for child in iterate_nodes(node) if "_target_" in child):
        module, _, name = target.rpartition(".")
        # A parent of an allowed package may export its classes.
        may_import = is_allowed(module) or any(package.startswith(f"{module}.") for package in allowed_packages)
        try:
            target_class = getattr(importlib.import_module(module), name, None) if may_import else None
        except ImportError as error:
            raise FacetrainError(f"{source} needs {target}: {get_first_line(error)}; put it on PYTHONPATH") from error
        if not (isinstance(target_class, type) and is_allowed(target_class.__module__)):
            raise FacetrainError(
                f"{source} names {target!r}, which is not one of facetrain's classes; "
                f"if you trust it, set {ALLOW_VARIABLE}={module.partition('.')[0]}"
            )


def iterate_nodes(node: Any) -> Iterator[Config]:
    """Yield every dictionary in `node`, parents first."""
    if isinstance(node, dict):
        yield node
        node = list(node.values())
    if isinstance(node, list | tuple):
        for child in node:
            yield from iterate_nodes(child)
