"""The parts of the R-CNN family, against slow references."""

import math
from itertools import product

import cv2
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support.helpers import create_random_boxes
from torchvision.models.detection._utils import BoxCoder as TorchvisionCoder
from torchvision.models.detection.roi_heads import fastrcnn_loss
from torchvision.ops import box_iou

from facetrain import models
from facetrain.configuration.compose import compose_config, instantiate_config
from facetrain.models.backend import fuse_batch_norm
from facetrain.models.roi.base import RoIFeatures, RoIOutput
from facetrain.models.roi.proposals import Proposals
from facetrain.objectives.assigners.base import Targets
from facetrain.objectives.fast_rcnn import FastRCNNLoss
from facetrain.objectives.mask_rcnn import rasterize_masks

# On cell boundaries at stride 4, so that the references need no rounding rule.
PROPOSALS = Proposals(torch.tensor([1, 0]), torch.tensor([[8.0, 4, 52, 40], [0, 12, 28, 56]]))


def create_targets(boxes, image_indices=None):
    boxes = torch.as_tensor(boxes, dtype=torch.float32)
    zeros = torch.zeros(len(boxes))
    image_indices = zeros.long() if image_indices is None else image_indices
    return Targets(boxes, torch.full((len(boxes), 5, 2), torch.nan), zeros.bool(), image_indices, zeros + 1)


def pool_adaptively(level, size):
    regions = zip(PROPOSALS.image_indices, (PROPOSALS.boxes / 4).long(), strict=True)
    return torch.stack(
        [F.adaptive_max_pool2d(level[i, :, y1 : y2 + 1, x1 : x2 + 1], size) for i, (x1, y1, x2, y2) in regions]
    )


def test_roi_pool_is_adaptive_max_pooling_of_the_region():
    level = torch.randn(2, 3, 16, 16)
    torch.testing.assert_close(models.RoIPool([3], [4], 4)(None, [level], PROPOSALS).values, pool_adaptively(level, 4))


def test_spatial_pyramid_pooling_concatenates_four_grids():
    level, extractor = torch.randn(2, 3, 16, 16), models.SpatialPyramidPool([3], [4], 4)
    expected = torch.cat([pool_adaptively(level, size).flatten(1) for size in (4, 3, 2, 1)], dim=1)
    torch.testing.assert_close(extractor(None, [level], PROPOSALS).values.flatten(1), expected)
    assert extractor.channels * extractor.size**2 == expected.shape[1] == 3 * 30


@pytest.mark.parametrize("is_exporting", [False, True])
@torch.no_grad()
def test_each_bin_votes_from_its_own_score_map(is_exporting, monkeypatch):
    level, extractor = torch.randn(2, 3, 16, 16), models.PositionSensitiveRoIAlign([3], [4], 3)
    maps = extractor.score_maps(level).unflatten(1, (5, 3, 3))
    expected = torch.zeros(2, 5)
    for index, row, column, y_step, x_step in product(range(2), range(3), range(3), (0.25, 0.75), (0.25, 0.75)):
        top_left, bottom_right = PROPOSALS.boxes[index].chunk(2)
        point = top_left + (bottom_right - top_left) * torch.tensor([column + x_step, row + y_step]) / 3
        bin_maps = maps[None, PROPOSALS.image_indices[index], :, row, column]
        expected[index] += (
            F.grid_sample(bin_maps, (point / 32 - 1).view(1, 1, 1, 2), "bilinear", "border", False).flatten() / 36
        )
    monkeypatch.setattr(torch.compiler, "is_exporting", lambda: is_exporting)
    head = models.VotingHead(5, 3, 1)
    rois = head(extractor(None, [level], PROPOSALS))
    torch.testing.assert_close(torch.cat([rois.logits[:, None], rois.box_offsets], dim=1), expected)
    assert not list(head.parameters())


@torch.no_grad()
def test_truncated_svd_drops_the_smallest_singular_values():
    torch.manual_seed(0)
    head = models.MLPHead(4, 3, 1, width=8, svd_rank=5)
    compressed = fuse_batch_norm(head)
    error = torch.linalg.matrix_norm(compressed.fc6(torch.eye(36)) - head.fc6(torch.eye(36)))
    torch.testing.assert_close(error, torch.linalg.svdvals(head.fc6.weight)[5:].norm())
    assert [layer.weight.shape for layer in compressed.fc6] == [(5, 36), (8, 5)]
    head.svd_rank = 8
    rois = RoIFeatures(PROPOSALS, torch.randn(2, 4, 3, 3), torch.zeros(2, 2), torch.ones(2, 2))
    torch.testing.assert_close(fuse_batch_norm(head)(rois).boxes, head(rois).boxes)


def test_the_loss_equals_torchvisions():
    rng = np.random.default_rng(0)
    boxes, targets = torch.tensor(create_random_boxes(rng, 300, 20)), create_targets(create_random_boxes(rng, 6, 20))
    logits, offsets = torch.randn(300, 2), torch.randn(300, 8)
    ious, face_indices = box_iou(boxes, targets.boxes).max(dim=1)
    target_offsets = TorchvisionCoder((10, 10, 5, 5)).encode_single(targets.boxes[face_indices], boxes)
    expected = fastrcnn_loss(logits, offsets, [(ious >= 0.5).long()], [target_offsets])
    rois = RoIOutput(
        Proposals(torch.zeros(300).long(), boxes), logits[:, 1] - logits[:, 0], boxes, box_offsets=offsets[:, 4:]
    )
    torch.testing.assert_close(tuple(FastRCNNLoss()(rois, targets).values()), expected)
    assert expected[1] > 0


def test_at_most_a_quarter_of_each_images_sample_is_positive():
    rng = np.random.default_rng(0)
    targets = create_targets(create_random_boxes(rng, 22, 900), torch.tensor([0] * 20 + [1] * 2))
    boxes = torch.tensor(create_random_boxes(rng, 600, 900)).view(3, 200, 4) + 1000
    proposals = models.TopKSelector(16).sample_training_proposals(torch.empty(3), boxes, torch.rand(3, 200), targets)
    assert proposals.image_indices.bincount().tolist() == [16, 16, 16]
    assert proposals.image_indices[proposals.boxes[:, 0] < 1000].bincount(minlength=3).tolist() == [4, 2, 0]


def test_mask_targets_equal_opencvs_polygon_test_or_the_inscribed_ellipse():
    polygon = np.float32([[10, 10], [50, 14], [28, 25], [47, 52], [12, 41], [12, 41]])  # concave, and padded
    faces = create_targets([[10, 10, 50, 52]] * 2)
    faces.polygons = torch.stack([torch.tensor(polygon), torch.full((6, 2), torch.nan)])
    masks = rasterize_masks(faces, torch.tensor([[5.0, 8, 54, 50]] * 2), 28)
    points = [[(5 + (column + 0.5) * 49 / 28, 8 + (row + 0.5) * 42 / 28) for column in range(28)] for row in range(28)]
    assert masks[0].tolist() == [[cv2.pointPolygonTest(polygon, point, False) > 0 for point in row] for row in points]
    assert masks[1].tolist() == [[math.hypot((x - 30) / 20, (y - 31) / 21) <= 1 for x, y in row] for row in points]


@torch.no_grad()
def test_each_candidate_has_the_mask_of_its_own_box():
    torch.manual_seed(0)
    network = instantiate_config(compose_config(["model=mask_rcnn"])["model"]).eval()
    network.proposal_selector.score_threshold = 0
    images = torch.randint(256, (2, 64, 64, 3), dtype=torch.uint8)
    boxes, scores, masks = network.predict_candidates(images)
    expected = network.mask_head(
        images, network(images[1:]).levels, Proposals(torch.zeros(len(boxes[1])).long(), boxes[1])
    )
    torch.testing.assert_close(masks[1], expected.sigmoid(), rtol=0, atol=1e-4)
    assert scores[1].any() and masks.shape[2:] == (28, 28)
