"""Dead channels must not separate a network's inference mode from its training mode."""

import copy
from functools import partial

import cv2
import numpy as np
import pytest
import torch
from support.helpers import MODELS, PORTRAIT, REPO
from torch import nn

from facetrain.configuration.compose import compose_config, instantiate_config
from facetrain.core.image_io import read_image
from facetrain.loading import find_checkpoint
from facetrain.models.backbones.pretrained import RANDOM_WEIGHTS_EPS, TimmBackbone, TorchvisionBackbone
from facetrain.models.checkpoints import initialize_network, load_weights, read_checkpoint
from facetrain.models.layers import BATCH_NORM_EPS, BatchNorm

DEAD_CHANNEL_STEP = 8
MAX_RELATIVE_GAP = 0.5


def sample_crops(count, seed):
    rng, image = np.random.default_rng(seed), cv2.resize(read_image(PORTRAIT), None, fx=0.5, fy=0.5)
    return torch.tensor(np.stack([image[y : y + 128, x : x + 128] for y, x in rng.integers(128, size=(count, 2))]))


def find_batch_norms(network):
    return [module for module in network.modules() if isinstance(module, nn.BatchNorm2d)]


def deactivate_channels(batch_norm, inputs):
    """Lower every eighth bias until that channel is negative on the whole batch."""
    normalized = nn.functional.batch_norm(inputs[0], None, None, training=True, eps=batch_norm.eps)
    batch_norm.bias[::DEAD_CHANNEL_STEP] = -normalized.amax(dim=(0, 2, 3))[::DEAD_CHANNEL_STEP]


@torch.no_grad()
def measure_mode_gap(model, eps=None):
    """The largest difference between the modes' features on unseen crops, relative to the largest feature."""
    torch.manual_seed(0)
    network = instantiate_config(compose_config([f"model={model}"])["model"]).train()
    seen, unseen = (
        network.normalize_images(sample_crops(12, 0)).contiguous(),
        network.normalize_images(sample_crops(4, 1)).contiguous(),
    )
    hooks = []
    for batch_norm in find_batch_norms(network):
        batch_norm.momentum, batch_norm.eps = 1.0, eps or batch_norm.eps
        hooks.append(batch_norm.register_forward_pre_hook(deactivate_channels))
    network.extract_features(seen)
    for hook in hooks:
        hook.remove()
    actual = copy.deepcopy(network).eval().extract_features(unseen)[0]
    expected = network.extract_features(torch.cat([unseen, seen]))[0][: len(unseen)]
    return ((actual - expected).abs().max() / expected.abs().max()).item()


@pytest.mark.parametrize("model", MODELS)
def test_dead_channels_leave_inference_mode_near_training_mode(model):
    assert measure_mode_gap(model) < MAX_RELATIVE_GAP


@pytest.mark.parametrize("color", [(0, 0, 0), (255, 255, 255), (255, 0, 0), (0, 255, 0), (0, 0, 255)])
@torch.no_grad()
def test_the_bundled_kestrel_large_has_bounded_features_on_a_plain_background(color):
    network = load_weights(find_checkpoint("kestrel_large")).network
    plain, photos = torch.tensor(color, dtype=torch.uint8).expand(1, 128, 128, 3), sample_crops(4, 0)
    plain_peak, photo_peak = (network(images).levels[0].abs().max() for images in (plain, photos))
    assert plain_peak < 2 * photo_peak


def test_dead_channels_separate_the_modes_with_torchs_eps():
    assert measure_mode_gap("blazeface", eps=1e-5) > 4 * MAX_RELATIVE_GAP


def test_eps_is_stored_with_the_weights():
    source, target = BatchNorm(4), BatchNorm(4)
    source.eps = 3e-4
    target.load_state_dict(source.state_dict())
    assert target.eps == 3e-4
    target.load_state_dict({}, strict=False)
    assert target.eps == 3e-4


def test_weights_without_eps_keep_torchs_when_loaded_or_fine_tuned():
    path = REPO / "tests/compatibility/fixtures/0.1.0/best.ckpt"
    network = instantiate_config(read_checkpoint(path)["facetrain"]["model"])
    assert {batch_norm.eps for batch_norm in find_batch_norms(network)} == {BATCH_NORM_EPS}
    initialize_network(network, path)
    for loaded in (network, load_weights(path).network):
        assert {batch_norm.eps for batch_norm in find_batch_norms(loaded)} == {1e-5}


@pytest.mark.parametrize(
    ("backbone", "library_eps"),
    [
        (partial(TimmBackbone, "tf_mobilenetv3_small_minimal_100"), 1e-3),
        (partial(TorchvisionBackbone, "mobilenet_v2"), 1e-5),
    ],
)
def test_a_library_backbone_gets_the_librarys_eps_from_weights_that_store_none(backbone, library_eps):
    source, target = backbone([8]), copy.deepcopy(backbone([8]))
    assert {batch_norm.eps for batch_norm in find_batch_norms(target)} == {RANDOM_WEIGHTS_EPS}
    target.load_state_dict({key: value for key, value in source.state_dict().items() if not key.endswith(".eps")})
    assert {batch_norm.eps for batch_norm in find_batch_norms(target)} == {library_eps}
    source.load_state_dict(target.state_dict())
    assert {batch_norm.eps for batch_norm in find_batch_norms(source)} == {library_eps}


def test_fine_tuning_kestrel_large_keeps_the_eps_of_its_pretrained_backbone():
    network = instantiate_config(compose_config(["model=kestrel_large", "landmarks=true"])["model"])
    initialize_network(network, find_checkpoint("kestrel_large"))
    assert {batch_norm.eps for batch_norm in find_batch_norms(network.backbone)} == {1e-5}
