"""`model.class_count`."""

import pytest
import torch

from facetrain.configuration.compose import compose_config, instantiate_config
from facetrain.loading import find_checkpoint
from facetrain.models.checkpoints import initialize_network, load_weights
from facetrain.objectives.assigners.base import Targets

TINY_BACKBONE = ["model.backbone.stem=8", "model.backbone.widths=[8,8,8]", "model.backbone.depths=[0,0,0]"]


@pytest.mark.parametrize("model", ["kestrel_lite", "kestrel", "faster_rcnn"])
def test_classes_are_learned_and_returned_with_the_candidates(model):
    torch.manual_seed(0)
    config = compose_config([f"model={model}", "landmarks=false", "model.class_count=3", *TINY_BACKBONE])
    network, objective = instantiate_config(config["model"]), instantiate_config(config["objective"])
    images = torch.zeros(3, 64, 64, 3, dtype=torch.uint8)
    for class_id in range(3):
        images[class_id, 20:44, 20:44, class_id] = 255
    boxes, landmarks = torch.tensor([[20.0, 20, 44, 44]] * 3), torch.full((3, 5, 2), torch.nan)
    targets = Targets(boxes, landmarks, torch.zeros(3).bool(), torch.arange(3), torch.ones(3), torch.arange(3))
    optimizer = torch.optim.Adam(network.parameters(), 0.01)
    for _ in range(50):
        optimizer.zero_grad()
        sum(objective(network(images, targets), targets).values()).backward()
        optimizer.step()
    assert all(parameter.grad is not None for parameter in network.parameters())
    candidates = dict(zip(network.output_names, network.eval().predict_candidates(images), strict=True))
    assert candidates["class_ids"][range(3), candidates["scores"].argmax(dim=1)].tolist() == [0, 1, 2]


@pytest.mark.parametrize("model", ["kestrel", "kestrel_lite"])
def test_single_class_weights_initialize_a_multi_class_network(model):
    path = find_checkpoint("kestrel")
    network = instantiate_config(compose_config([f"model={model}", "landmarks=false", "model.class_count=3"])["model"])
    initialize_network(network, path)
    stored, actual = load_weights(path).network.state_dict(), network.state_dict()
    added_names = [name for name in actual if name not in stored]
    assert added_names and all("class_" in name for name in added_names)
    assert all(torch.equal(actual[name], stored[name]) for name in actual.keys() & stored.keys())
