"""Kestrel's second stage: its crops, its proposals and its loss."""

from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy.ndimage import map_coordinates
from torchvision.ops import batched_nms, box_iou, distance_box_iou_loss, nms

from facetrain import models
from facetrain.core.boxes import compute_iou
from facetrain.models.roi.base import RoIOutput
from facetrain.models.roi.crops import sample_square_crops
from facetrain.models.roi.proposals import Proposals, compute_batched_nms_indices, compute_cluster_nms_mask
from facetrain.objectives.assigners.base import Targets
from facetrain.objectives.roi import RoILoss


def create_random_boxes(*shape):
    corners = torch.rand(*shape, 2) * 80
    return torch.cat([corners, corners + 10 + torch.rand(*shape, 2) * 20], dim=-1)


def create_inputs(seed):
    """Return a network, images, and dense boxes and scores."""
    torch.manual_seed(seed)
    network = models.TwoStageDetector(
        models.ThresholdSelector(score_threshold=0.9, proposals_per_megapixel=1000),
        partial(models.CropExtractor, crop_scale=1.7),
        partial(models.CropHead, widths=[8, 8, 8, 8], landmarks=True),
        average_logits=True,
        backbone=models.KestrelNet(4, [4], [0]),
        neck=None,
        head=models.PointHead,
        priors=models.PriorGenerator([8]),
        coder=models.BoxCoder(),
    )
    images = torch.randint(256, (3, 96, 128, 3), dtype=torch.uint8)
    return network.eval(), images, create_random_boxes(3, 200), torch.rand(3, 200)


@pytest.mark.parametrize("seed", range(5))
def test_crops_equal_scipys_inside_and_outside_the_image(seed):
    torch.manual_seed(seed)
    images, image_indices = torch.randint(256, (3, 20, 33, 3), dtype=torch.uint8), torch.randint(3, (12,))
    centers, sizes = torch.rand(12, 2) * 50 - 10, torch.rand(12, 1) * 60 + 1
    crops = sample_square_crops(images, image_indices, centers, sizes, 8)
    for crop, i, (x, y), (size,) in zip(crops, image_indices, centers.tolist(), sizes.tolist(), strict=True):
        offsets = (np.arange(8) + 0.5) * size / 8 - size / 2 - 0.5
        coordinates = np.meshgrid(y + offsets, x + offsets, indexing="ij")
        planes = images[i].permute(2, 0, 1).double()
        expected = [map_coordinates(plane, coordinates, order=1, mode="grid-constant") for plane in planes]
        np.testing.assert_allclose(crop, expected, atol=0.01)


def test_batched_nms_equals_torchvisions():
    torch.manual_seed(0)
    arguments = create_random_boxes(300), torch.rand(300), torch.randint(3, (300,)), 0.4
    assert compute_batched_nms_indices(*arguments).tolist() == batched_nms(*arguments).tolist()


def test_cluster_nms_equals_torchvisions_nms():
    torch.manual_seed(0)
    boxes = create_random_boxes(4, 80)
    for image_boxes, keep in zip(boxes, compute_cluster_nms_mask(boxes, 0.4), strict=True):
        expected = nms(image_boxes, -torch.arange(80.0), 0.4).tolist()
        assert keep.nonzero()[:, 0].tolist() == expected and len(expected) < 70


@pytest.mark.parametrize("targets", [None, SimpleNamespace(valid=torch.ones(1))])
def test_training_proposals_survive_nms_and_start_above_the_threshold(targets):
    network, images, boxes, scores = create_inputs(0)
    scores = scores**2
    actual = network.proposal_selector.sample_training_proposals(images, boxes * 2, scores, targets).boxes
    inference = network.proposal_selector.select_proposals(boxes * 2, scores)[0].boxes
    assert 20 < len(inference) < len(actual)
    assert sorted(actual[: len(inference)].tolist()) == sorted(inference.tolist())


@pytest.mark.parametrize("seed", range(3))
@torch.no_grad()
def test_priors_above_the_threshold_are_refined_after_nms_within_each_image(seed):
    network, images, boxes, scores = create_inputs(seed)
    actual = network.refine_candidates(images, [], {"boxes": boxes, "scores": scores})
    for i in range(3):
        keep = []
        for prior in scores[i].argsort(descending=True).tolist():
            ious = compute_iou(boxes[i, [prior]].numpy(), boxes[i, keep].numpy())
            if scores[i, prior] >= 0.9 and not (ious > 0.4).any():
                keep.append(prior)
        assert actual["scores"][i].nonzero()[:, 0].tolist() == sorted(keep) != []
        rois = network.predict_rois(images[i, None], [], Proposals(torch.zeros(len(keep)).long(), boxes[i, keep]))
        expected_scores = ((rois.logits + scores[i, keep].logit()) / 2).sigmoid()
        torch.testing.assert_close(
            {name: values[i, keep] for name, values in actual.items()},
            {"boxes": rois.boxes, "scores": expected_scores, "landmarks": rois.landmarks},
        )


def test_all_scores_are_zero_if_no_prior_reaches_the_threshold():
    network, images, boxes, scores = create_inputs(0)
    assert not network.refine_candidates(images, [], {"boxes": boxes, "scores": scores / 2})["scores"].any()


@pytest.mark.parametrize("prior_count", [1, 200])
def test_training_samples_a_fixed_number_of_proposals(prior_count):
    network, images, boxes, scores = create_inputs(0)
    boxes, scores = boxes[:, :prior_count], scores[:, :prior_count]
    proposals = network.proposal_selector.sample_training_proposals(images, boxes, scores, None)
    assert len(proposals.boxes) == round(1000 * 3 * 96 * 128 / 1e6)
    assert (boxes[proposals.image_indices] == proposals.boxes[:, None]).all(dim=2).any(dim=1).all()


@pytest.mark.parametrize(("seed", "count"), [(0, 30), (1, 30), (2, 0)])
def test_the_loss_equals_a_loop_over_proposals(seed, count):
    torch.manual_seed(seed)
    boxes, image_indices = create_random_boxes(200), torch.randint(2, (200,))
    predictions = torch.randn(200), boxes + torch.randn(200, 4), torch.rand(200, 5, 2) * 90, torch.randn(200, 3)
    rois = RoIOutput(Proposals(image_indices, boxes), *predictions)
    landmarks = torch.where(torch.rand(count, 5, 1) < 0.3, torch.nan, torch.rand(count, 5, 2) * 90)
    columns = torch.rand(count) < 0.3, torch.randint(2, (count,)), torch.rand(count), torch.randint(-1, 3, (count,))
    targets = Targets(create_random_boxes(count), landmarks, *columns)

    losses = {"roi_class": [], "roi_box": [], "roi_landmarks": [], "roi_class_id": []}
    for i in range(200):
        faces = targets[targets.image_indices == image_indices[i]]
        iou, j = box_iou(boxes[i, None], faces.boxes)[0].max(dim=0) if len(faces) else (0, None)
        if iou >= 0.15 and faces.ignore[j]:
            continue
        target_score = torch.tensor(0.0)
        if iou >= 0.35:
            target_score = box_iou(rois.boxes[i, None], faces.boxes[j, None])[0, 0] * faces.confidence[j]
            losses["roi_box"].append(0.5 * distance_box_iou_loss(rois.boxes[i], faces.boxes[j]))
            errors = (rois.landmarks[i] - faces.landmarks[j]).abs() / faces.sizes[j].prod().sqrt()
            losses["roi_landmarks"] += list(2 * errors[errors.isfinite()])
            if faces.class_ids[j] >= 0:
                losses["roi_class_id"].append(-rois.class_id_logits[i].log_softmax(0)[faces.class_ids[j]])
        losses["roi_class"].append(F.binary_cross_entropy_with_logits(rois.logits[i], target_score))
    assert bool(losses["roi_box"]) == bool(losses["roi_class_id"]) == bool(count)
    expected = {name: float(sum(terms)) / max(1, len(terms)) for name, terms in losses.items()}
    for terms in (RoILoss()(rois, targets), RoILoss()(rois, targets.pad_rows(40, 2))):
        assert {name: term.item() for name, term in terms.items()} == pytest.approx(expected, 1e-4)


def test_a_diverged_network_gives_nan_logits_and_no_error():
    network, images, boxes, scores = create_inputs(0)
    proposals = network.proposal_selector.sample_training_proposals(images, boxes * torch.nan, scores * torch.nan, None)
    assert network.predict_rois(images, [], proposals).logits.isnan().all()
