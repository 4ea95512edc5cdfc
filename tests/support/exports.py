"""Builders and assertions for tests of exported files."""

import numpy as np
import onnx
import torch
from support.helpers import PORTRAIT

from facetrain.configuration.compose import compose_config, instantiate_config
from facetrain.core.image_io import read_image
from facetrain.export.graphs import serialize_with_spec
from facetrain.export.nms_graph import append_nms
from facetrain.models.checkpoints import LoadedNetwork
from facetrain.storage.model_spec import ModelSpec
from facetrain.storage.model_zoo import DIRECTORY
from facetrain.storage.onnx_metadata import read_onnx_metadata

KESTREL_PATH = DIRECTORY / "kestrel" / "model.onnx"


def read_portrait_batch():
    return np.stack([read_image(PORTRAIT)[top : top + 512 : 2, :512:2] for top in (0, 80)])


def build_untrained_weights(*overrides):
    """A seeded network with the batch statistics of the portrait, so its outputs have a trained network's magnitude."""
    torch.manual_seed(0)
    network = instantiate_config(compose_config(["landmarks=true", *overrides])["model"])
    if hasattr(network, "roi_head"):
        network.proposal_selector.score_threshold = 0.012  # just above the score of an untrained prior
    for module in network.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1.0
    with torch.no_grad():
        network(torch.tensor(read_portrait_batch()))
    class_names = [f"class_{index}" for index in range(network.class_count)] if network.class_count > 1 else []
    return LoadedNetwork(network.eval(), ModelSpec(network.stride, class_names=class_names))


def build_kestrel_nms_graph():
    graph = KESTREL_PATH.read_bytes()
    spec = ModelSpec.from_json(read_onnx_metadata(graph)["facetrain"], KESTREL_PATH)
    return serialize_with_spec(*append_nms(onnx.load_model_from_string(graph), spec))


def assert_same_predictions(actual, expected):
    """Compare two `Candidates`, or two `Detections`."""
    np.testing.assert_allclose(actual.scores, expected.scores, atol=1e-3)
    np.testing.assert_allclose(actual.boxes, expected.boxes, atol=0.5, rtol=1e-4)
    for name in ("landmarks", "class_ids"):
        assert (getattr(actual, name) is None) == (getattr(expected, name) is None)
        if getattr(actual, name) is not None:
            np.testing.assert_allclose(getattr(actual, name), getattr(expected, name), atol=0.5)
