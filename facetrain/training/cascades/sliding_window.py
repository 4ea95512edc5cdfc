"""The base of sliding-window procedures: sampling faces, and rounds of hard negative mining."""

from abc import abstractmethod
from dataclasses import dataclass
from functools import partial

import numpy as np
from threadpoolctl import threadpool_limits

from facetrain.configuration.schema import TrainConfig
from facetrain.core.errors import FacetrainError
from facetrain.inference.cascades.base import PyramidScales
from facetrain.inference.cascades.sliding_window import Classifier, SlidingWindow
from facetrain.storage.model_spec import ModelSpec
from facetrain.storage.run_directory import RunDirectory
from facetrain.training.cascades.base import StageContext, StagewiseProcedure, State, check_range
from facetrain.training.cascades.patches import compute_median_aspect_ratio, mine_false_positives, sample_face_patches
from facetrain.training.distributed import DistributedContext
from facetrain.training.splits import DatasetSplits

MIN_PATCH_COUNT = 20  # of faces, and of false positives in a round
FACE_SAMPLING_FRACTION = 0.2  # of the budget


@dataclass(frozen=True)
class SlidingWindowProcedure(StagewiseProcedure):
    """Each round mines the current classifier's false positives and trains on them. `steps` counts rounds.

    Attributes:
        scales: The pyramid that the detector scans.
        rounds: The maximum. Training also ends when too few false positives remain, or the budget is spent.
        faces: The maximum number of face patches, mirror images included.
        negatives: The maximum number of false positives per round.
        jitter: The maximum shift and scale change of a face, as a fraction of its size.
    """

    scales: PyramidScales
    rounds: int
    faces: int
    negatives: int
    jitter: float

    def __post_init__(self) -> None:
        check_range("rounds", self.rounds, 1)
        check_range("faces", self.faces, MIN_PATCH_COUNT)
        check_range("negatives", self.negatives, MIN_PATCH_COUNT)
        check_range("jitter", self.jitter, 0, 0.5)

    @abstractmethod
    def build_classifier(self, state: State) -> Classifier:
        """Return the classifier that `state` describes. Before the first round, it accepts every window."""

    @abstractmethod
    def fit_classifier(self, stage: StageContext, state: State, false_positives: np.ndarray) -> None:
        """Update the classifier in `state` from the patches `state["faces"]` and `false_positives`."""

    def run(self, config: TrainConfig, data: DatasetSplits, run: RunDirectory, context: DistributedContext) -> None:
        # Images are already scanned on every core. In a threaded BLAS, each small product would spin until all of
        # its workers had been scheduled.
        with threadpool_limits(1, "blas"):
            super().run(config, data, run, context)

    def build_cascade(self, state: State, spec: ModelSpec) -> SlidingWindow:
        return SlidingWindow(self.build_classifier(state), self.scales, state["aspect"].item(), spec)

    def train_stage(self, stage: StageContext, state: State) -> bool:
        samples, window_size = stage.data.train, self.build_classifier(state).window_size
        if stage.index == 0:
            is_timed_out = partial(stage.has_elapsed, FACE_SAMPLING_FRACTION)
            state["aspect"] = np.array(compute_median_aspect_ratio(samples, window_size))
            state["faces"] = sample_face_patches(samples, window_size, self.faces, self.jitter, stage.rng, is_timed_out)
        # A round may mine for a third of the remaining time.
        is_timed_out = partial(
            stage.has_elapsed, (2 * stage.budget.get_elapsed_seconds() / stage.budget.seconds + 1) / 3
        )
        detector = self.build_cascade(state, stage.spec)
        false_positives = mine_false_positives(detector, samples, self.negatives, stage.rng, is_timed_out)
        if min(len(false_positives), len(state["faces"])) < MIN_PATCH_COUNT:
            if stage.index:
                return False
            raise FacetrainError(f"training needs {MIN_PATCH_COUNT // 2} faces, and images with background; add images")
        self.fit_classifier(stage, state, false_positives)
        return stage.index + 1 < (stage.budget.steps or self.rounds) and not stage.has_elapsed(0.95)
