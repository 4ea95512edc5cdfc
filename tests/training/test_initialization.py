"""`init_modules` and `optim.frozen_modules`."""

import pytest
import torch

from facetrain import FacetrainError
from facetrain.configuration.compose import compose_config
from facetrain.configuration.schema import parse_config
from facetrain.loading import find_checkpoint
from facetrain.models.checkpoints import load_weights
from facetrain.training.config_resolution import resolve_config
from facetrain.training.initialization import build_network
from facetrain.training.network.procedure import assemble_module
from facetrain.training.optim.optimizers import build_parameter_groups


def build_kestrel(*overrides, resumed=False):
    return build_network(parse_config(compose_config(["model=kestrel", "landmarks=true", *overrides])), resumed)[0]


def test_a_module_takes_its_weights_from_a_model_with_another_first_stage():
    network = build_kestrel("model.neck.width=16", "+init_modules.roi_head=kestrel")
    source = load_weights(find_checkpoint("kestrel")).network
    torch.testing.assert_close(network.roi_head.state_dict(), source.roi_head.state_dict())
    assert not torch.equal(network.backbone.unpadded_stem.weight, source.backbone.unpadded_stem.weight)


def test_init_replaces_a_pretrained_backbone_without_downloading_it(monkeypatch):
    monkeypatch.setattr("timm.models._builder.load_pretrained", lambda *_, **__: pytest.fail("downloaded"))
    config = parse_config(compose_config(["experiment=kestrel_large_shipped", "init=kestrel_large"]))
    assert config.model["backbone"]["pretrained"]
    expected = load_weights(find_checkpoint("kestrel_large")).network.state_dict()
    torch.testing.assert_close(build_network(config, resumed=False)[0].state_dict(), expected)


@pytest.mark.parametrize("name", ["kestrel", "kestrel_large"])
def test_a_final_round_starts_from_the_bundled_weights_and_keeps_their_inference_settings(name):
    module, _ = assemble_module(parse_config(resolve_config([f"experiment={name}_final", f"init={name}"])))
    bundled = load_weights(find_checkpoint(name))
    torch.testing.assert_close(module.network.state_dict(), bundled.network.state_dict())
    for key in ("padding", "suppression", "iou"):
        assert getattr(module.spec, key) == getattr(bundled.spec, key)


@pytest.mark.parametrize("resumed", [False, True])
def test_frozen_modules_are_not_optimized(resumed):
    network = build_kestrel("optim.frozen_modules=[backbone.stages.0,neck]", resumed=resumed)
    optimized_ids = {id(tensor) for group in build_parameter_groups(network, 1, 1) for tensor in group["params"]}
    for name, parameter in network.named_parameters():
        assert (id(parameter) in optimized_ids) != name.startswith(("backbone.stages.0.", "neck.")), name


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("optim.frozen_modules=[trunk]", "optim.frozen_modules: the network has no module 'trunk'; it has backbone"),
        ("+init_modules.roi_head=blazeface", "init_modules.roi_head=blazeface: the network has no module 'roi_head'"),
        ("+init_modules.neck=kestrel model.neck.width=16", "init_modules.neck=kestrel: the two modules have different"),
    ],
)
def test_an_absent_or_different_module_is_an_error(overrides, message):
    with pytest.raises(FacetrainError, match=message):
        build_kestrel(*overrides.split())
