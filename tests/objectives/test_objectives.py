import math
from dataclasses import replace
from functools import cache
from itertools import product

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support.helpers import create_random_boxes
from torch.profiler import ProfilerActivity, profile
from torchvision.ops import box_iou, distance_box_iou_loss

from facetrain.configuration.compose import compose_config, instantiate_config
from facetrain.models.coders import BoxCoder
from facetrain.models.detectors.dense import DenseOutput
from facetrain.models.priors import PriorGenerator
from facetrain.objectives.assigners.atss import ATSS
from facetrain.objectives.assigners.base import Assignment, Targets
from facetrain.objectives.assigners.hambox import HAMBox
from facetrain.objectives.assigners.max_iou import IoUMatcher, _bound_candidate_count, _compute_search_radius
from facetrain.objectives.assigners.simota import SimOTA
from facetrain.objectives.regression import EIoU, compute_diou_loss

ASSIGNERS = ["iou", "iou_top", "hambox", "atss", "simota"]
LOSS_PAIRS = [("softmax", "smooth_l1"), ("focal", "diou"), ("quality_focal", "eiou"), ("objectness", "eiou")]
BLAZEFACE = [[16, 24], [32, 48, 64, 80, 96, 128]]


def create_random_output(images=2, size=128, sizes=BLAZEFACE, seed=0):
    torch.manual_seed(seed)
    grid = PriorGenerator([8, 16], sizes)([torch.zeros(1, 1, size // stride, size // stride) for stride in (8, 16)])
    logits, boxes, points, extra = (
        torch.randn(images, len(grid), *shape, requires_grad=True) for shape in ((), (4,), (5, 2), (1,))
    )
    return DenseOutput(
        logits, boxes, points, grid, BoxCoder(), {"objectness": extra, "class_logits": logits[..., None]}
    )


def create_targets(boxes, image=None, ignore=False):
    boxes = torch.as_tensor(boxes, dtype=torch.float32).reshape(-1, 4)
    image = torch.zeros(len(boxes), dtype=torch.long) if image is None else torch.as_tensor(image)
    return Targets(
        boxes,
        torch.full((len(boxes), 5, 2), torch.nan),
        torch.full((len(boxes),), ignore),
        image,
        torch.ones(len(boxes)),
    )


def create_random_targets(seed, count=14):
    rng = np.random.default_rng(seed)
    return create_targets(create_random_boxes(rng, count, extent=64, max_size=60), rng.integers(2, size=count))


def get_pairs(assignment, faces):
    """Return {(image index, prior index): face index}."""
    valid = assignment.faces.row_mask
    face = (assignment.faces.boxes[valid, None] == faces.boxes).all(dim=2).nonzero()[:, 1]
    priors = zip(*(index[valid].tolist() for index in assignment.index), strict=True)
    pairs = dict(zip(priors, face.tolist(), strict=True))
    assert len(pairs) == len(face)
    return pairs


def compute_anchor_iou(output, faces):
    return box_iou(faces.boxes, output.priors.get_boxes(torch.arange(len(output.priors))))


def compute_predicted_iou(output, faces):
    boxes = output.coder.decode(output.boxes.detach(), output.priors.centers, output.priors.sizes)
    return torch.stack(
        [box_iou(box[None], boxes[image])[0] for box, image in zip(faces.boxes, faces.image_indices, strict=True)]
    )


def resolve_conflicts(matches, faces):
    """Assign each prior to the best of the (quality, face, prior) `matches` that contain it."""
    return {
        (int(faces.image_indices[face]), prior): face for _, face, prior in sorted(matches, key=lambda c: (c[0], -c[1]))
    }


def list_matches(ious, threshold):
    return [(float(ious[face, prior]), face, prior) for face, prior in (ious >= threshold).nonzero().tolist()]


@pytest.mark.parametrize("seed", range(5))
def test_iou_matching_equals_a_dense_greedy_reference(seed):
    output, faces = create_random_output(seed=seed), create_random_targets(seed)
    ious = compute_anchor_iou(output, faces)
    expected = resolve_conflicts(list_matches(ious, 0.35), faces)
    free = ious - 1e-5 * (faces.centers[:, None] - output.priors.centers).abs().sum(dim=2)
    for _ in range(len(faces)):
        face, prior = divmod(int(free.argmax()), free.shape[1])
        expected[int(faces.image_indices[face]), prior] = face
        free[face], free[faces.image_indices == faces.image_indices[face], prior] = -1, -1
    for targets in (faces, faces.pad_rows(20, 2)):
        assert get_pairs(IoUMatcher()(output, targets), faces) == expected


@pytest.mark.parametrize("threshold", [0.1, 0.25, 0.35, 0.5])
@pytest.mark.parametrize("sizes", [BLAZEFACE, [[32], [64]], [[8], [128]]])
def test_static_candidate_count_suffices_for_any_aspect_ratio(threshold, sizes):
    output = create_random_output(images=1, size=512, sizes=sizes)
    centers, half_sizes = 200 + 100 * torch.rand(500, 2), 4 * 60 ** torch.rand(500, 2)
    faces, priors = create_targets(torch.cat([centers - half_sizes, centers + half_sizes], dim=1)), output.priors
    _, is_candidate = priors.tabulate_near(centers, _compute_search_radius(priors, faces, threshold), None)
    assert is_candidate.shape[1] <= _bound_candidate_count(priors.generator, threshold)


@pytest.mark.parametrize("seed", range(3))
def test_ignored_regions_equal_a_dense_reference(seed):
    output, faces = create_random_output(seed=seed), create_random_targets(seed, count=6)
    faces = replace(faces, boxes=faces.boxes * 2 - 40, ignore=torch.ones(6, dtype=torch.bool))
    strides = torch.where(output.priors.sizes < 32, 8, 16)
    distances = (output.priors.centers - faces.centers[:, None]).abs()
    is_near = (distances <= torch.maximum(faces.sizes[:, None], strides) / 2).all(dim=2)
    expected = torch.stack([is_near[faces.image_indices == image].any(dim=0) for image in range(2)])
    assert expected.any() and torch.equal(SimOTA()(output, faces).ignored, expected)


def test_max_positives_keeps_the_best_anchors_and_ignores_other_matches():
    output, faces = create_random_output(images=1), create_targets([31, 42, 93, 111])
    ious, assignment = compute_anchor_iou(output, faces)[0], IoUMatcher(0.25, max_positives=5)(output, faces)
    torch.testing.assert_close(ious[assignment.prior_indices].sort(descending=True).values, ious.topk(5).values)
    assert assignment.ignored.sum() == (ious >= 0.25).sum() - 5 > 0


@pytest.mark.parametrize("seed", range(5))
def test_atss_equals_a_dense_reference(seed):
    output, faces, matches = create_random_output(sizes=[[16], [48]], seed=seed), create_random_targets(seed), []
    ious = compute_anchor_iou(output, faces)
    for face in range(len(faces)):
        offset = output.priors.centers - faces.centers[face]
        fine, coarse = offset.norm(dim=1).split([256, 64])
        nearest = torch.cat([fine.argsort()[:9], 256 + coarse.argsort()[:9]])
        threshold = ious[face, nearest].mean() + ious[face, nearest].std()
        inside = [prior for prior in nearest.tolist() if (offset[prior].abs() < faces.sizes[face] / 2).all()]
        matches += [(float(ious[face, prior]), face, prior) for prior in inside if ious[face, prior] >= threshold]
    assert get_pairs(ATSS()(output, faces), faces) == resolve_conflicts(matches, faces)


@pytest.mark.parametrize("seed", range(5))
def test_simota_equals_a_dense_reference(seed):
    output, faces, matches = create_random_output(sizes=None, seed=seed), create_random_targets(seed), []
    ious, stride = compute_predicted_iou(output, faces), output.priors.sizes
    for face in range(len(faces)):
        offset, half = (output.priors.centers - faces.centers[face]).abs(), faces.sizes[face] / 2
        near = ((offset <= 2.5 * stride) & (offset <= half + stride / 2)).all(dim=1).nonzero()[:, 0]
        score = output.logits[faces.image_indices[face]].detach().sigmoid().sqrt()
        cost = -score.log() - 3 * (ious[face] + 1e-7).log() + 1e3 * (offset >= half).any(dim=1)
        positive_count = max(1, int(ious[face, near].sort(descending=True).values[:10].sum()))
        matches += [
            (-float(cost[prior]), face, prior) for prior in near[cost[near].argsort()[:positive_count]].tolist()
        ]
    for targets in (faces, faces.pad_rows(20, 2)):
        assert get_pairs(SimOTA()(output, targets), faces) == resolve_conflicts(matches, faces)


def test_hambox_compensates_an_unmatched_face_with_anchors_that_predict_it():
    output, faces = create_random_output(images=1), create_targets([[30, 30, 38, 38], [60, 60, 110, 110]])
    near = (output.priors.centers - faces.centers[0]).norm(dim=1).argsort(stable=True)[:5]
    shifted = faces.boxes[0] + torch.tensor([0, 0.1, 0.2, 0.3, 2])[:, None] * torch.tensor([1, 0, 1, 0])
    offsets = torch.zeros_like(output.boxes)
    offsets[0, near] = output.coder.encode(shifted, output.priors.centers[near], output.priors.sizes[near])
    assignment = HAMBox()(replace(output, boxes=offsets), faces)
    assert get_pairs(assignment, faces) == resolve_conflicts(
        list_matches(compute_anchor_iou(output, faces), 0.35), faces
    ) | {(0, p): 0 for p in near[:3].tolist()}
    assert sorted(assignment.prior_indices[assignment.compensated].tolist()) == sorted(near[:3].tolist())
    assert assignment.ignored[0].nonzero()[:, 0].tolist() == sorted(near[3:].tolist())


@cache
def build_objective(assigner="iou", class_loss="softmax", box_loss="smooth_l1"):
    return instantiate_config(
        compose_config([f"assigner={assigner}", f"class_loss={class_loss}", f"box_loss={box_loss}"])["objective"]
    )


def test_ssds_loss_equals_a_slow_reference():
    output, faces, ssd = create_random_output(), create_random_targets(0, count=4), build_objective()
    assignment, class_loss = ssd.assigner(output, faces), 0
    for image, logits in enumerate(output.logits):
        labels = torch.zeros(len(logits), dtype=torch.long)
        labels[assignment.prior_indices[assignment.faces.image_indices == image]] = 1
        losses = F.cross_entropy(torch.stack([torch.zeros_like(logits), logits], dim=1), labels, reduction="none")
        class_loss += losses[labels == 1].sum() + losses[labels == 0].topk(3 * max(1, int(labels.sum()))).values.sum()
    priors = output.priors.centers[assignment.prior_indices], output.priors.sizes[assignment.prior_indices]
    errors = (output.boxes[assignment.index] - output.coder.encode(assignment.faces.boxes, *priors)).abs()
    terms = ssd(output, faces)
    torch.testing.assert_close(terms["class"], class_loss / len(errors))
    torch.testing.assert_close(terms["box"], torch.where(errors < 1, errors**2 / 2, errors - 0.5).sum() / len(errors))


@pytest.mark.parametrize(
    ("box", "expected"),
    [
        ([0, 0, 10, 10], 0),
        ([5, 0, 15, 10], 2 / 3 - 0.05),
        ([20, 0, 30, 10], 1 + 100 / 300 - 0.05),
        ([0, 0, 10, 9.5], 5 * 0.05**2),
    ],
)
def test_eiou_equals_its_formula(box, expected):
    output = create_random_output(images=1)
    offsets = output.coder.encode(torch.tensor([box], dtype=torch.float32), output.priors.centers, output.priors.sizes)
    assignment = Assignment(torch.tensor([0]), create_targets([0, 0, 10, 10]), torch.tensor([]))
    assert float(EIoU()(replace(output, boxes=offsets[None]), assignment)) == pytest.approx(expected, abs=1e-4)


def test_diou_equals_torchvisions():
    first, second = (
        torch.from_numpy(create_random_boxes(np.random.default_rng(seed), 200, extent=40)) for seed in (0, 1)
    )
    torch.testing.assert_close(compute_diou_loss(first, second), distance_box_iou_loss(first, second))


@pytest.mark.parametrize("assigner", ["iou", "iou_top_16", "simota", "simota_sized"])
@pytest.mark.parametrize(("seed", "losses"), list(enumerate(LOSS_PAIRS)))
def test_padding_changes_neither_losses_nor_gradients(assigner, seed, losses):
    objective, output = build_objective(assigner, *losses), create_random_output(seed=seed)
    output = replace(output, class_id_logits=torch.randn(2, len(output.priors), 3, requires_grad=True))
    inputs = output.logits, output.boxes, output.landmarks, output.class_id_logits
    faces = replace(
        create_random_targets(seed),
        landmarks=torch.rand(14, 5, 2) * 100,
        ignore=torch.rand(14) < 0.3,
        confidence=torch.rand(14),
        class_ids=torch.randint(-1, 3, (14,)),
    )
    faces.boxes[0, 2], faces.ignore[0] = faces.boxes[0, 0], True  # clipping can leave an ignored face without area
    for targets in (faces, faces[torch.arange(0)]):
        actual, expected = objective(output, targets.pad_rows(32, 2)), objective(output, targets)
        torch.testing.assert_close(actual, expected)
        torch.testing.assert_close(*(torch.autograd.grad(sum(terms.values()), inputs) for terms in (actual, expected)))


def test_quality_focal_loss_equals_its_formula():
    output = replace(create_random_output(images=1), logits=torch.zeros(1, 2))
    assignment = Assignment(torch.tensor([0]), create_targets([0, 0, 10, 10]), torch.tensor([]))
    losses = build_objective(class_loss="quality_focal").class_loss(output, assignment, torch.tensor([0.8]))
    assert losses[0].tolist() == pytest.approx([math.log(2) * 0.3**2, math.log(2) * 0.5**2])


@pytest.mark.parametrize(("assigner", "losses"), list(product(ASSIGNERS, LOSS_PAIRS)))
def test_any_assigner_trains_with_any_loss_with_or_without_faces(assigner, losses):
    objective = build_objective(assigner, *losses)
    for faces in (create_random_targets(0), create_targets([])):
        output = create_random_output()
        terms = objective(output, faces)
        gradients = torch.autograd.grad(sum(terms.values()), (output.logits, output.boxes, output.landmarks))
        assert all(tensor.isfinite().all() for tensor in (*terms.values(), *gradients))
        assert terms["class"] > 0 and (terms["box"] > 0) == bool(len(faces))
        assert terms["landmarks"] == 0  # no landmark is labeled


@pytest.mark.parametrize("assigner", ASSIGNERS)
@pytest.mark.parametrize("box", [[40, 40, 90, 90], [41, 41, 43, 43]])
def test_an_ignored_face_is_neither_positive_nor_negative(assigner, box):
    output, faces = create_random_output(images=1), create_targets(box, ignore=True)
    terms = build_objective(assigner, "focal")(output, faces)
    (gradient,) = torch.autograd.grad(terms["class"], output.logits)
    distance = (output.priors.centers - faces.centers).abs().amax(dim=1)
    assert terms["box"] == 0
    assert not gradient[0, distance <= max(faces.sizes[0, 0] / 2, distance.min())].any()
    assert gradient[0, distance > 40].all()


def test_only_labeled_landmarks_are_learned():
    output, faces = create_random_output(images=1), create_targets([40, 40, 90, 90])
    faces.landmarks[0, 1] = torch.tensor([70, 55])
    (gradient,) = torch.autograd.grad(build_objective()(output, faces)["landmarks"], output.landmarks)
    assert gradient.abs().sum(dim=(0, 1, 3)).bool().tolist() == [False, True, False, False, False]


@pytest.mark.parametrize("assigner", ASSIGNERS)
def test_two_thousand_faces_need_no_table_of_faces_by_priors(assigner):
    output, objective = create_random_output(images=1, size=1024), build_objective(assigner)
    faces = create_targets(create_random_boxes(np.random.default_rng(0), 2000, extent=990, max_size=30))
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as run:
        terms = objective(output, faces)
    assert terms["box"] > 0
    assert max(event.self_cpu_memory_usage for event in run.events()) < 20e6  # that table alone would take 460 MB
