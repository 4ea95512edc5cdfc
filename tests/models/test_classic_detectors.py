"""The parts of YOLOv1, OverFeat, Rowley's detector and SSD's VGG, against slow references."""

from itertools import product

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support.helpers import compute_reference_iou, create_random_boxes
from torchvision.models import vgg
from torchvision.models.detection.ssd import SSDFeatureExtractorVGG

from facetrain import models
from facetrain.configuration.compose import compose_config, instantiate_config
from facetrain.models.detectors.overfeat import accumulate_boxes
from facetrain.models.detectors.rowley import derotate_crops
from facetrain.models.roi.base import RoIOutput
from facetrain.models.roi.proposals import Proposals
from facetrain.objectives.assigners.base import Targets
from facetrain.objectives.rowley import RouterLoss


def test_yolov1s_loss_equals_the_papers_equation():
    torch.manual_seed(0)
    config = compose_config(["model=yolov1"])
    output = instantiate_config(config["model"])(torch.randint(256, (2, 448, 448, 3), dtype=torch.uint8))
    boxes, image_indices = torch.tensor([[30.0, 200, 130, 330], [300, 20, 420, 100]]), torch.tensor([1, 0])
    targets = Targets(boxes, torch.zeros(2, 5, 2), torch.zeros(2).bool(), image_indices, torch.ones(2))
    confidence, offsets = output.extras["confidence"].view(2, 7, 7, 2), output.boxes.view(2, 7, 7, 2, 4)
    expected = 0.5 * confidence.square().sum()
    for (x1, y1, x2, y2), image_index in zip(boxes.tolist(), image_indices, strict=True):
        (column, x), (row, y) = divmod((x1 + x2) / 128, 1), divmod((y1 + y2) / 128, 1)  # cells are 64 pixels
        cell, ious = (image_index, int(row), int(column)), []
        for dx, dy, root_width, root_height in offsets[cell].tolist():
            center = 64 * np.array([column + 0.5 + dx, row + 0.5 + dy])
            half_size = 448 * np.array([root_width, root_height]) ** 2 / 2
            ious.append(compute_reference_iou([*center - half_size, *center + half_size], [x1, y1, x2, y2]))
        best = *cell, int(np.argmax(ious))
        target = torch.tensor([x - 0.5, y - 0.5, ((x2 - x1) / 448) ** 0.5, ((y2 - y1) / 448) ** 0.5])
        expected += 5 * (offsets[best] - target).square().sum()
        expected += (confidence[best] - max(ious)) ** 2 - 0.5 * confidence[best] ** 2
    torch.testing.assert_close(sum(instantiate_config(config["objective"])(output, targets).values()), expected / 2)


@torch.no_grad()
def test_yolov1_predicts_the_same_98_boxes_for_an_image_and_its_padded_square():
    network = instantiate_config(compose_config(["model=yolov1"])["model"]).eval()
    images = torch.randint(256, (1, 96, 320, 3), dtype=torch.uint8)
    boxes, scores = network.predict_candidates(images)
    torch.testing.assert_close((boxes, scores), network.predict_candidates(F.pad(images, (0, 0, 0, 0, 0, 224))))
    assert boxes.shape == (1, 98, 4)


@torch.no_grad()
def test_offset_pooling_equals_the_interleaved_results_of_each_offset():
    head, level = models.OffsetPoolingHead([4], [1], width=6).eval(), torch.randn(1, 4, 20, 20)
    actual = head.window[:2](level)[..., 4:-4, 4:-4]  # the cells that padding does not reach
    for row, column in product(range(3), repeat=2):
        expected = F.conv2d(F.max_pool2d(level[..., row:, column:], 3), head.window[1].weight)
        torch.testing.assert_close(actual[..., row::3, column::3], expected)


def test_accumulation_equals_a_loop_over_windows():
    rng = np.random.default_rng(0)
    boxes, scores = create_random_boxes(rng, 60, extent=15), rng.uniform(0, 1, 60).astype(np.float32) ** 2
    actual = accumulate_boxes({"boxes": torch.tensor(boxes)[None], "scores": torch.tensor(scores)[None]})
    assert 0 < (scores <= 0.05).sum() < 30
    for index, box in enumerate(boxes):
        if scores[index] <= 0.05:
            assert actual["scores"][0, index] == 0
            continue
        weights = np.interp([compute_reference_iou(box, other) for other in boxes], [0.4, 0.6], [0, 1]) * (
            scores - 0.05
        ).clip(0)
        assert actual["scores"][0, index].item() == pytest.approx(weights.sum() / (weights.sum() + 2), abs=1e-5)
        np.testing.assert_allclose(actual["boxes"][0, index], np.average(boxes, 0, weights), atol=1e-3)


@torch.no_grad()
def test_the_pyramid_maps_each_scales_boxes_to_the_image(monkeypatch):
    monkeypatch.setattr("facetrain.models.detectors.overfeat.accumulate_boxes", lambda candidates: candidates)
    network = instantiate_config(compose_config(["model=overfeat", "model.scale_count=3"])["model"]).eval()
    network.head.predictors.levels[0]["boxes"].weight.zero_()
    boxes, _ = network.predict_candidates(torch.zeros(1, 392, 784, 3, dtype=torch.uint8))
    for scale_boxes, scale in zip(boxes[0].split([49 * 98, 35 * 70, 25 * 50]), (1.0, 1.4, 1.96), strict=True):
        last_center = torch.tensor([784, 392]) - 4 * scale
        torch.testing.assert_close(scale_boxes[-1], torch.cat([last_center - 16 * scale, last_center + 16 * scale]))


@pytest.mark.parametrize("quarter_turn_count", [1, 2, -1])
def test_derotation_undoes_a_counter_clockwise_rotation(quarter_turn_count):
    crops = torch.randn(2, 3, 8, 8)
    rotated = torch.tensor(np.rot90(crops.numpy(), quarter_turn_count, axes=(2, 3)).copy())
    actual = derotate_crops(rotated, torch.full((2,), quarter_turn_count * torch.pi / 2))
    torch.testing.assert_close(actual, crops, rtol=0, atol=1e-4)


@torch.no_grad()
def test_ssds_vgg_equals_torchvisions():
    backbone = models.ReducedVGG([512, 256, 256, 256, 256], atrous=True)
    with torch.device("meta"):
        reference = SSDFeatureExtractorVGG(vgg.make_layers(vgg.cfgs["D"]), highres=True)
    shapes = [
        [layer.weight.shape for layer in module.modules() if isinstance(layer, torch.nn.Conv2d)]
        for module in (backbone, reference)
    ]
    assert shapes[0][:-1] == shapes[1][:-1]  # the last kernel is 3x3 here, and 4x4 there
    levels = backbone(torch.randn(1, 3, 64, 64))
    assert [level.shape[1] for level in levels] == backbone.channels
    assert [level.shape[2] for level in levels] == [max(1, 64 // stride) for stride in backbone.strides]
    torch.testing.assert_close(levels[0].norm(dim=1), torch.full((1, 8, 8), 20.0))


def test_the_routers_target_is_the_counter_clockwise_angle_of_the_matched_face():
    boxes, image_indices = torch.tensor([[0.0, 0, 20, 20], [50, 50, 70, 70]]), torch.zeros(2).long()
    columns = torch.zeros(1, 5, 2), torch.zeros(1).bool(), image_indices[:1], torch.ones(1)
    directions = torch.tensor([[0.0, 1.0], [5.0, 5.0]])  # the second proposal matches no face
    rois = RoIOutput(Proposals(image_indices, boxes), torch.zeros(2), boxes, extras={"directions": directions})
    for angle, expected in ((90.0, 0), (0.0, 2), (-90.0, 4)):
        terms = RouterLoss()(rois, Targets(boxes[:1], *columns, angles=torch.tensor([angle])))
        assert terms["roi_angle"].item() == pytest.approx(expected, abs=1e-6)
