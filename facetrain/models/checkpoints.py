"""Checkpoints hold tensors and plain data only, and describe their own network."""

import io
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from facetrain.configuration.compose import Config, check_targets, instantiate_config
from facetrain.core.errors import FacetrainError, get_first_line
from facetrain.core.file_io import write_file
from facetrain.models.detectors.dense import DenseDetector
from facetrain.models.detectors.two_stage import TwoStageDetector
from facetrain.models.importers import import_released
from facetrain.models.legacy_format import LEGACY_PREFIX, read_legacy_checkpoint
from facetrain.storage.migrations import CONFIG_VERSION, VERSION_KEY, migrate_checkpoint
from facetrain.storage.model_spec import METADATA_KEY, ModelSpec

EMA_PREFIX = "ema_network."  # the prefix, in Lightning's state dict, of the weights that are validated and used
OPTIONAL_PARAMETER = re.compile(r"roi_head\.|roi_extractor\.|mask_head\.|.*landmarks")
CLASS_PARAMETER = re.compile(r"class_head\.|.*class_id_logits")


@dataclass(frozen=True)
class LoadedNetwork:
    network: DenseDetector
    spec: ModelSpec
    model: str | None = None  # the `model=` that builds such a network
    config: Config | None = None  # the stored `model` section, with `pretrained` off; None for a third party's file


def describe_model(model: Config, spec: ModelSpec) -> dict[str, Any]:
    """The entry that makes a Lightning checkpoint loadable on its own."""
    return {METADATA_KEY: {"model": model, "spec": spec.to_json(), VERSION_KEY: CONFIG_VERSION}}


def write_checkpoint(checkpoint: dict[str, Any], path: Path) -> None:
    content = io.BytesIO()
    torch.save(checkpoint, content)
    write_file(path, content.getvalue())


def read_checkpoint(path: Path) -> dict[str, Any]:
    try:
        content = path.read_bytes()
        if content.startswith(LEGACY_PREFIX):
            checkpoint = read_legacy_checkpoint(content)
        else:
            checkpoint = torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
    except Exception as error:  # a damaged pickle can raise almost anything
        raise FacetrainError(
            f"{path} is truncated, or holds more than tensors and plain data; copy or download it again"
        ) from error
    if not isinstance(checkpoint, dict):
        raise FacetrainError(f"{path} holds a {type(checkpoint).__name__}, not a checkpoint; check the path")
    try:
        return migrate_checkpoint(checkpoint, path)
    except (KeyError, TypeError, AttributeError) as error:
        raise FacetrainError(f"{path} is damaged ({get_first_line(error)}); copy or download it again") from error


def load_weights(path: Path, model: Config | None = None) -> LoadedNetwork:
    """Load the network of a facetrain checkpoint, or of a third party's released file.

    It is built from `model` or, by default, from the file's own description, which may name no foreign code.
    """
    checkpoint = read_checkpoint(path)
    try:
        if METADATA_KEY not in checkpoint:
            return LoadedNetwork(*import_released(checkpoint.get("state_dict", checkpoint), path))
        spec = ModelSpec.from_json(checkpoint[METADATA_KEY]["spec"], path)
        if model is None:
            model = checkpoint[METADATA_KEY]["model"]
            check_targets(model, path, ["facetrain.models"])
        network = rebuild_network(model)
        state = checkpoint["state_dict"]
        network.load_state_dict(
            {key.removeprefix(EMA_PREFIX): state[key] for key in state if key.startswith(EMA_PREFIX)}
        )
    except (KeyError, TypeError, AttributeError, RuntimeError) as error:
        raise FacetrainError(
            f"{path} does not fit the network it describes ({get_first_line(error)}); check it"
        ) from error
    name = spec.origin.get("model")
    name = "kestrel_lite" if name == "kestrel" and not isinstance(network, TwoStageDetector) else name
    return LoadedNetwork(network.eval(), spec, name, _disable_pretrained(model))


def rebuild_network(model: Config) -> DenseDetector:
    """Build a stored config's network to load weights into, so without downloading a pretrained backbone."""
    return instantiate_config(_disable_pretrained(model))


def _disable_pretrained(node: Any) -> Any:
    if isinstance(node, dict):
        return {key: False if key == "pretrained" else _disable_pretrained(value) for key, value in node.items()}
    return [_disable_pretrained(value) for value in node] if isinstance(node, list | tuple) else node


def initialize_network(network: DenseDetector, path: Path) -> ModelSpec:
    """Load stored weights of the same model into `network`.

    Either may lack the other's landmarks or second stage. Class predictors are loaded only if the class counts match.
    """
    weights = load_weights(path)
    if weights.network.priors.cells != network.priors.cells:
        raise FacetrainError(f"{path} has other priors than this model; choose the model= that it was trained as")
    source, target = weights.network.state_dict(), network.state_dict()
    if weights.network.class_count != network.class_count:
        source = {name: tensor for name, tensor in source.items() if not CLASS_PARAMETER.match(name)}
    for name in sorted(source.keys() | target.keys()):
        is_optional = OPTIONAL_PARAMETER.match(name) or CLASS_PARAMETER.match(name)
        if not (source[name].shape == target[name].shape if name in source and name in target else is_optional):
            raise FacetrainError(f"{path} differs from this model at {name}; choose the model= that it was trained as")
    network.load_state_dict(source, strict=False)
    return weights.spec
