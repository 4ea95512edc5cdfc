"""The multi-task loss: an assigner, and a loss for each task."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from facetrain.core.errors import FacetrainError
from facetrain.models.detectors.dense import DenseOutput
from facetrain.models.roi.base import RoIOutput
from facetrain.objectives.assigners.base import Assigner, Assignment, Targets, compute_paired_iou
from facetrain.objectives.classification import ClassLoss, compute_class_id_loss
from facetrain.objectives.normalization import compute_loss_normalizer
from facetrain.objectives.regression import BoxLoss, LandmarkLoss
from facetrain.objectives.roi import RoILoss

HEAD_EXTRAS = ("head_logits", "head_boxes")


@dataclass(frozen=True)
class Objective:
    """Returns the named terms of the loss, each weighted and divided by the number of positives in the batch.

    Attributes:
        head_weight: The weight of PyramidBox's auxiliary task, detecting the head around each face; 0 omits it.
        roi_loss: The loss of a two-stage detector's second stage.
    """

    assigner: Assigner
    class_loss: ClassLoss
    box_loss: BoxLoss
    landmark_loss: LandmarkLoss
    head_weight: float = 0.0
    roi_loss: Callable[[RoIOutput, Targets], dict[str, Tensor]] = field(default_factory=RoILoss)

    has_static_shapes = True

    def __call__(self, output: DenseOutput, targets: Targets) -> dict[str, Tensor]:
        assignment = self.assigner(output, targets)
        terms = self._compute_detection_terms(output, assignment)
        if output.landmarks is not None:
            terms["landmarks"] = self.landmark_loss.weight * self.landmark_loss(output.landmarks, output, assignment)
        if output.class_id_logits is not None:
            terms["class_id"] = compute_class_id_loss(output.class_id_logits[assignment.index], assignment.faces)
        if output.rois:
            terms |= self.roi_loss(output.rois, targets)
        if self.head_weight:
            output = replace(output, logits=output.extras["head_logits"].squeeze(2), boxes=output.extras["head_boxes"])
            heads = replace(targets, boxes=targets.boxes + torch.cat([-targets.sizes, targets.sizes], dim=1) / 2)
            head_terms = self._compute_detection_terms(output, self.assigner(output, heads))
            terms |= {f"head_{name}": self.head_weight * term for name, term in head_terms.items()}
        return terms

    def check(self, output: DenseOutput) -> None:
        """Raise `FacetrainError` if `output` lacks something that the assigner or a loss reads."""
        if self.assigner.needs_anchors and not output.priors.generator.anchored:
            raise FacetrainError(
                f"{type(self.assigner).__name__} compares faces with anchors, and this model has none; "
                "use assigner=simota, or give it +model.priors.sizes"
            )
        if missing := [name for name in self.class_loss.required_extras if name not in output.extras]:
            raise FacetrainError(
                f"the {type(self.class_loss).__name__} loss reads `{missing[0]}`, which this model's head does not "
                "predict; choose another class_loss"
            )
        if self.head_weight and not all(name in output.extras for name in HEAD_EXTRAS):
            raise FacetrainError("objective.head_weight needs a head with head_anchors=true; set it to 0")

    def _compute_detection_terms(self, output: DenseOutput, assignment: Assignment) -> dict[str, Tensor]:
        with torch.no_grad():
            quality = compute_paired_iou(output.decoded(*assignment.index), assignment.faces.boxes)
            compensated = torch.zeros_like(quality).bool() if assignment.compensated is None else assignment.compensated
            is_matched = assignment.faces.row_mask & ~compensated
            normalizers = compute_loss_normalizer(torch.stack([is_matched.sum(), compensated.sum()]))
            box_weights = is_matched * normalizers[0] + compensated * normalizers[1]
            class_weights = ~assignment.ignored * normalizers[0]
            if assignment.compensated is not None:
                class_weights[assignment.index] = torch.where(compensated, quality, 1) * box_weights
        return {
            "class": (self.class_loss(output, assignment, quality) * class_weights).sum(),
            "box": self.box_loss.weight * (self.box_loss(output, assignment) * box_weights).sum(),
        }
