"""The network and the model spec that a run starts with."""

from dataclasses import replace

from torch import nn

from facetrain.configuration.compose import instantiate_config
from facetrain.configuration.schema import TrainConfig
from facetrain.core.errors import FacetrainError
from facetrain.loading import find_checkpoint
from facetrain.models.checkpoints import initialize_network, load_weights, rebuild_network
from facetrain.models.detectors.dense import DenseDetector
from facetrain.storage.model_spec import ModelSpec


def build_model_spec(config: TrainConfig, stride: int) -> ModelSpec:
    node = config.inference | {"_target_": "facetrain.storage.model_spec.ModelSpec"}
    return instantiate_config(node, stride=stride, class_names=config.class_names)


def build_network(config: TrainConfig, resumed: bool) -> tuple[DenseDetector, ModelSpec]:
    """Weights that would be replaced are not read: pretrained ones with `init`, and initial ones too if `resumed`."""
    if config.model is None:
        raise FacetrainError(f"{config.name} is a cascade, and this needs one network; choose a dense model=")
    network = rebuild_network(config.model) if resumed or config.init else instantiate_config(config.model)
    spec = build_model_spec(config, network.stride)
    if config.init and not resumed:
        spec = replace(spec, threshold=initialize_network(network, find_checkpoint(config.init)).threshold)
    elif not resumed:
        for name, weights in config.init_modules.items():
            initialize_module(network, name, weights)
    for name in config.optim.frozen_modules if config.optim else ():
        get_module(network, name, "optim.frozen_modules").requires_grad_(False)
    return network, spec


def initialize_module(network: nn.Module, name: str, weights: str) -> None:
    """Copy into the module `name` of `network` the tensors of the module of that name in `weights`."""
    setting = f"init_modules.{name}={weights}"
    source = get_module(load_weights(find_checkpoint(weights)).network, name, setting)
    try:
        get_module(network, name, setting).load_state_dict(source.state_dict())
    except RuntimeError as error:
        raise FacetrainError(
            f"{setting}: the two modules have different layers; match their widths, landmarks and classes"
        ) from error


def get_module(network: nn.Module, name: str, setting: str) -> nn.Module:
    """Return the submodule with the dotted `name`. `setting` is the config key that an error reports."""
    modules = dict(network.named_modules())
    if not name or name not in modules:
        child_names = ", ".join(dict(network.named_children()))
        raise FacetrainError(f"{setting}: the network has no module {name!r}; it has {child_names}")
    return modules[name]
