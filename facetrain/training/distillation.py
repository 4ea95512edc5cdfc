"""The losses and pseudo-labels that `teacher=` and `init=` add to a run."""

import logging

from facetrain.configuration.schema import TrainConfig
from facetrain.labeling.pseudo_labels import PseudoLabeler
from facetrain.loading import find_artifact, find_checkpoint
from facetrain.models.checkpoints import load_weights
from facetrain.models.detectors.dense import DenseDetector
from facetrain.objectives.distillation import FeatureDistillationLoss
from facetrain.objectives.retention import RetentionLoss

log = logging.getLogger(__name__)

DEFAULT_SCORE_WEIGHT = 0.3  # `distillation.scores=auto` without a feature loss


def build_feature_loss(config: TrainConfig, student: DenseDetector) -> FeatureDistillationLoss | None:
    """Return None unless the teacher is a checkpoint with a feature map at one of the student's strides."""
    if not config.teacher:
        return None
    teacher = find_artifact(config.teacher, "onnxruntime", prefer_checkpoint=True)
    if not teacher.is_checkpoint:
        teacher.open_backend(1, "cpu", "onnxruntime")  # an invalid file must fail before the data is read
        return None
    loss = FeatureDistillationLoss(student, teacher.load_network().network, config.distillation.features)
    return loss if loss.weight and loss.pairs else None


def build_retention_loss(config: TrainConfig) -> RetentionLoss | None:
    """Return None if `retention` is 0, or is still "auto" because the data has not been read."""
    if config.retention == "auto" or not config.retention:
        return None
    return RetentionLoss(load_weights(find_checkpoint(config.init)).network, config.retention)


def build_pseudo_labeler(config: TrainConfig, has_landmarks: bool, has_feature_loss: bool) -> PseudoLabeler | None:
    """Return None if the labels need nothing from the teacher or the initial weights."""
    needs_landmarks = config.landmarks and not has_landmarks
    if config.teacher:
        score_weight, box_weight = config.distillation.scores, config.distillation.boxes
        if score_weight == "auto":  # with a feature loss, this saves a teacher pass over every whole image
            score_weight = 0.0 if has_feature_loss else DEFAULT_SCORE_WEIGHT
        is_needed = score_weight or box_weight or config.unlabelled or needs_landmarks
        return PseudoLabeler(config.teacher, score_weight, box_weight) if is_needed else None
    if needs_landmarks and config.init:
        log.info("The labels have no landmarks, so the initial weights provide them")
        return PseudoLabeler(config.init, only_landmarks=True)
    return None
