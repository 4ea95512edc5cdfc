"""A linear SVM on HOG features, retrained on its own false positives (Dalal and Triggs, 2005)."""

import logging
import warnings
from dataclasses import dataclass

import numpy as np

from facetrain.core.errors import FacetrainError
from facetrain.inference.cascades.hog import FEATURES_PER_CELL, HogTemplate, compute_hog_features
from facetrain.inference.cascades.sliding_window import MIN_LOGIT
from facetrain.training.cascades.base import StageContext, State, check_range
from facetrain.training.cascades.sliding_window import SlidingWindowProcedure

log = logging.getLogger(__name__)

LOGITS_PER_MARGIN = -MIN_LOGIT  # so that a scan reports exactly the windows that violate the negative margin
CHUNK_SIZE = 500  # patches
MIN_RETAINED_MARGIN = -1.1  # a negative that scores less is not a support vector, and is dropped


@dataclass(frozen=True)
class HogSvm(SlidingWindowProcedure):
    """Each round refits the SVM on the faces and on all false positives that are still near its margin.

    Attributes:
        side: The window size, in pixels.
        cell: The size of a histogram cell, in pixels.
        svm_c: The SVM's C.
    """

    side: int
    cell: int
    svm_c: float

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range("cell", self.cell, 2)
        check_range("side", self.side, 3 * self.cell)
        check_range("svm_c", self.svm_c, 1e-9)
        if self.side % self.cell:
            raise FacetrainError(f"procedure.side must be a multiple of procedure.cell={self.cell}, got {self.side}")

    def build_classifier(self, state: State) -> HogTemplate:
        shape = self.side // self.cell, self.side // self.cell, FEATURES_PER_CELL
        weights = state.get("weights", np.zeros(np.prod(shape) + 1, np.float32))
        return HogTemplate(weights[:-1].reshape(shape), weights[-1].item(), self.cell)

    def fit_classifier(self, stage: StageContext, state: State, false_positives: np.ndarray) -> None:
        from sklearn.exceptions import ConvergenceWarning
        from sklearn.svm import LinearSVC

        faces = state["faces"]
        negatives = np.concatenate([state.get("negatives", false_positives[:0]), false_positives])
        patches = np.concatenate([faces, negatives])
        chunks = np.array_split(patches, len(patches) // CHUNK_SIZE + 1)
        features = np.concatenate([compute_hog_features(chunk, self.cell) for chunk in chunks])
        features -= (mean := features.mean(axis=0))  # liblinear converges in far fewer passes on centered features
        svm = LinearSVC(C=self.svm_c, loss="hinge", tol=0.1, intercept_scaling=3, random_state=0)
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            svm.fit(features, np.arange(len(patches)) < len(faces))
        weights = svm.coef_[0].astype(np.float32)
        margins = features @ weights + svm.intercept_[0]
        state["weights"] = LOGITS_PER_MARGIN * np.append(weights, np.float32(svm.intercept_[0] - mean @ weights))
        state["negatives"] = negatives[margins[len(faces) :] > MIN_RETAINED_MARGIN]
        log.info(
            f"Round {stage.index + 1}: {len(false_positives)} false positives; "
            f"recall is {(margins[: len(faces)] > 0).mean():.1%} on {len(faces)} training faces"
        )
