"""The type of `metrics.json`."""

from typing import Any, Required, TypedDict

from facetrain.evaluation.reporting.error_analysis import ConfusionMatrix, RecallByGroup


class MetricsRecord(TypedDict, total=False):
    """Which optional keys are present depends on the benchmark and the arguments; see docs/evaluation.md."""

    easy: float
    medium: float
    hard: float
    ap_all: float
    demo_ap: float
    dist_roc: float
    cont_roc: float
    dist_roc_end: float
    cont_roc_end: float
    false_positives_end: int
    ap50: float
    ap75: float
    ap: float
    map50: float
    ap50_by_class: dict[str, float]
    landmark_error: float
    landmark_faces: int
    landmark_nme: float
    landmark_nme_faces: int
    mask_ap50: float
    mask_ap75: float
    mask_ap: float
    recall_threshold: float
    recall_by_group: RecallByGroup
    confusion_matrix: ConfusionMatrix
    images: Required[int]
    partial: Required[bool]
    notes: Required[list[str]]
    unreadable: Required[list[str]]
    problems: Required[list[str]]
    protocol: Required[dict[str, Any]]
