import copy
from itertools import product
from unittest.mock import create_autospec

import pytest
import torch
from support.helpers import MODELS
from torch import nn
from torchvision.models import vgg16
from torchvision.models.detection.ssd import SSDFeatureExtractorVGG

from facetrain.configuration.compose import compose_config, instantiate_config
from facetrain.models.backbones.vgg import ReducedVGG
from facetrain.models.backend import fuse_batch_norm
from facetrain.models.coders import BoxCoder, CellCoder
from facetrain.models.cpu_layers import Conv
from facetrain.models.heads import YuNetHead
from facetrain.models.layers import BatchNorm, PatchConv
from facetrain.models.priors import PriorGenerator


def build_network(*overrides):
    return instantiate_config(compose_config(overrides)["model"]).eval()


def create_blank_images(height, width):
    return torch.zeros(1, height, width, 3, dtype=torch.uint8)


@pytest.mark.parametrize(
    ("model", "parameters", "priors"),
    [
        ("blazeface", 198_384, 22_400),
        ("blazeface_lite", 170_838, 22_400),
        ("blazeface_nas", 58_756, 22_400),
        ("blazeface_nas_v2", 97_156, 22_400),
        ("faceboxes", 1_007_330, 8_525),
        ("faceboxes_paddle", 921_442, 136_400),
        ("faceboxes_lite", 515_208, 41_600),
        ("yunet", 75_856, 8_400),
        ("yunet_s", 54_608, 8_400),
    ],
)
def test_published_sizes(model, parameters, priors):
    network = build_network(f"model={model}", f"landmarks={'yunet' in model}")
    assert sum(parameter.numel() for parameter in network.parameters()) == parameters
    assert network(create_blank_images(640, 640)).logits.shape == (1, priors)


@pytest.mark.parametrize("model", MODELS)
def test_fusing_batch_norm_preserves_the_candidates(model):
    network, images = (
        build_network(f"model={model}", "landmarks=true"),
        torch.randint(256, (2, 256, 128, 3), dtype=torch.uint8),
    )
    with torch.no_grad():
        for layer in network.modules():
            if isinstance(layer, nn.BatchNorm2d):
                layer.momentum = 1.0
        network.train()(images)
        torch.testing.assert_close(
            fuse_batch_norm(network).predict_candidates(images),
            network.eval().predict_candidates(images),
            rtol=1e-3,
            atol=1e-2,
        )


@pytest.mark.parametrize(
    ("library", "name"),
    [
        ("torchvision", name)
        for name in ("resnet18", "mobilenet_v3_small", "vgg11", "shufflenet_v2_x0_5", "regnet_x_400mf")
    ]
    + [("timm", name) for name in ("mobilenetv3_small_050", "resnet10t")],
)
def test_library_backbones_return_the_requested_strides(library, name):
    model = "faceboxes" if name.startswith("resnet") else "yunet"  # strides up to 128 add levels; up to 32 do not
    network = build_network(f"model={model}", f"backbone={library}", f"model.backbone.name={name}")
    output = network(create_blank_images(128, 256))
    assert output.priors.shapes == [(128 // stride, 256 // stride) for stride in network.priors.strides]
    assert output.logits.shape == (1, len(output.priors))


def test_priors_are_ordered_by_row_column_and_anchor():
    grid = PriorGenerator([8], [[16, 32]], [[2, 1]])([torch.zeros(1, 1, 2, 3)])
    cell = [(2, 2, 16), (6, 2, 16), (2, 6, 16), (6, 6, 16), (4, 4, 32)]
    expected = [
        [8 * column + x, 8 * row + y, size] for row, column in product(range(2), range(3)) for x, y, size in cell
    ]
    assert torch.cat([grid.centers, grid.sizes], dim=1).tolist() == expected


@pytest.mark.parametrize("seed", range(5))
def test_near_finds_exactly_the_priors_within_the_radius(seed):
    torch.manual_seed(seed)
    grid = PriorGenerator([8, 16], [[16, 24], [64]], [[2, 1], [1]])([torch.zeros(1, 1, 8, 12), torch.zeros(1, 1, 4, 6)])
    points, radius = torch.rand(20, 2) * 140 - 20, torch.rand(20, 1, 2) * 30 - 2
    point, prior, type_indices = grid.near(points, radius)
    expected = ((points[:, None] - grid.centers).abs() <= radius).all(dim=2).nonzero().tolist()
    assert sorted(torch.stack([point, prior], dim=1).tolist()) == expected
    assert torch.equal(grid.anchor_types.sizes[type_indices], grid.sizes[prior])


def test_the_coder_follows_ssd_and_decodes_what_it_encodes():
    coder, prior = BoxCoder(), (torch.tensor([[20.0, 20]]), torch.tensor([[10.0]]))
    box, points = torch.tensor([[16.0, 8, 26, 28]]), torch.rand(1, 5, 2) * 40
    torch.testing.assert_close(coder.encode(box, *prior), torch.tensor([[1, -2, 0, 3.465736]]))
    torch.testing.assert_close(coder.decode(coder.encode(box, *prior), *prior), box)
    torch.testing.assert_close(coder.decode_points(coder.encode_points(points, *prior), *prior), points)


def test_yunets_score_is_class_times_objectness():
    (level,) = YuNetHead([8], [1], depth=0)([torch.randn(2, 8, 5, 5) * 30])
    torch.testing.assert_close(
        level["logits"].sigmoid(), level["class_logits"].sigmoid() * level["objectness"].sigmoid()
    )


@pytest.mark.parametrize(("kernel", "stride"), [(5, 1), (5, 2), (3, 2)])
@pytest.mark.parametrize("shape", [(12, 16), (7, 9)])
def test_fast_depthwise_gradients_are_torchs(kernel, stride, shape):
    conv = Conv(6, 6, kernel, stride, kernel // 2, groups=6, bias=False).double()
    x = torch.randn(2, 6, *shape, dtype=torch.float64).contiguous(memory_format=torch.channels_last).requires_grad_()
    fast, plain = conv(x), nn.Conv2d.forward(conv, x)
    assert "Depthwise" in fast.grad_fn.name()
    grad = torch.randn_like(plain)
    torch.testing.assert_close(*(torch.autograd.grad(y, (x, conv.weight), grad) for y in (fast, plain)))


def test_vectorized_batch_normalization_is_near_torchs():
    torch.manual_seed(0)
    x = torch.randn(8, 24, 64, 64) * torch.arange(1, 25)[:, None, None] + torch.arange(24)[:, None, None]
    x, vectorized = x.contiguous(memory_format=torch.channels_last), BatchNorm(24)
    nn.init.uniform_(vectorized.weight)
    plain = copy.deepcopy(vectorized)
    assert 0 < (vectorized(x) - nn.BatchNorm2d.forward(plain, x)).abs().mean() < 0.02
    torch.testing.assert_close(vectorized.running_mean, plain.running_mean)
    torch.testing.assert_close(vectorized.running_var, plain.running_var, rtol=1e-3, atol=0)


@pytest.mark.parametrize("size", [32, 192])
def test_the_patch_stem_has_the_output_and_the_gradient_of_a_plain_convolution(size):
    stem = PatchConv(3, 8, 4).to(memory_format=torch.channels_last)
    pixels = torch.randn(1, size, size, 3).permute(0, 3, 1, 2)
    actual, expected = stem(pixels), nn.Conv2d.forward(stem, pixels)
    torch.testing.assert_close(actual, expected)
    gradients = (torch.autograd.grad(output.square().mean(), stem.weight) for output in (actual, expected))
    torch.testing.assert_close(*gradients)


def test_yolos_coder_keeps_a_center_in_its_cell():
    coder, prior = CellCoder(32), (torch.tensor([[48.0, 16]]), torch.tensor([[100.0]]))
    box = torch.tensor([[20.0, -10, 90, 30]])
    torch.testing.assert_close(coder.decode(coder.encode(box, *prior), *prior), box)
    assert coder.decode(torch.tensor([[50.0, -50, 0, 0]]), *prior).tolist() == [[14, -50, 114, 50]]


def test_darknet_19_has_its_published_layers():
    backbone = build_network("experiment=yolov2_paper").backbone
    assert (sum(isinstance(layer, nn.Conv2d) for layer in backbone.modules()), backbone.strides) == (22, [32])
    assert backbone.join[0].weight.shape == (1024, 1280, 3, 3)


def create_vgg16():
    """Return torchvision's VGG16 with seeded weights. The rows of a linear layer overlap in memory, to save 470 MB."""
    generator, state = torch.Generator().manual_seed(0), {}
    with torch.device("meta"):
        network = vgg16(init_weights=False)
    for name, parameter in network.state_dict().items():
        is_linear, std = parameter.ndim == 2, (2 / parameter[0].numel()) ** 0.5
        values = std * torch.randn(sum(parameter.shape) if is_linear else parameter.shape, generator=generator)
        state[name] = values.as_strided(parameter.shape, (1, 1)) if is_linear else values
    network.load_state_dict(state, assign=True)
    return network


@torch.no_grad()
def test_pretrained_vgg_equals_torchvisions_ssd_extractor_with_subsampled_linear_layers(monkeypatch):
    source = create_vgg16()
    download = create_autospec(torch.hub.load_state_dict_from_url, return_value=source.state_dict())
    monkeypatch.setattr("torchvision.models._api.load_state_dict_from_url", download)
    backbone = ReducedVGG([], atrous=True, pretrained=True)

    # The extractor leaves fc6 and fc7 random. They take every 4th unit, and fc6 every 3rd row and column of 7x7.
    reference, units = SSDFeatureExtractorVGG(source.features, highres=False), torch.arange(0, 4096, 4)
    _, fc6, _, fc7, _ = reference.extra[0][-1]
    for row, column in product(range(3), repeat=2):
        input_indices = torch.arange(512) * 49 + 3 * row * 7 + 3 * column
        fc6.weight[:, :, row, column] = source.classifier[0].weight[units[:, None], input_indices]
    fc7.weight[:, :, 0, 0] = source.classifier[3].weight[units[:, None], units]
    fc6.bias[:], fc7.bias[:] = source.classifier[0].bias[units], source.classifier[3].bias[units]
    del reference.extra[1:]

    images = torch.randn(1, 3, 112, 112)  # 7x7 at fc6, so that each of its dilated taps reads the map
    torch.testing.assert_close(backbone(images), list(reference(images).values()), rtol=1e-4, atol=1e-4)
