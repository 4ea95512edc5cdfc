"""Boosting a cascade of Haar stumps. Each stage continues from the sum of the earlier ones (Xiao et al., 2003)."""

import logging
from dataclasses import dataclass

import numpy as np

from facetrain.inference.cascades.haar import (
    HAAR_WINDOW_SIZE,
    HaarCascade,
    Stage,
    compute_corner_weights,
    compute_integral_images,
)
from facetrain.training.cascades.base import StageContext, State, check_range
from facetrain.training.cascades.sliding_window import SlidingWindowProcedure

log = logging.getLogger(__name__)

FEATURE_GRIDS = np.array([(2, 1), (1, 2), (3, 1), (1, 3), (2, 2)])  # a feature's rectangle counts in x and y
BIN_COUNT, BIN_SPAN = 32, 6.0  # a feature's candidate thresholds span `BIN_SPAN` standard deviations
HOLD_OUT_INTERVAL = 5  # every fifth face is held out, and sets the rejection thresholds
MEDIAN_FACE_LOGIT = 6.0  # above the last stage's rejection threshold
STAGE_KEYS = ("features", "cuts", "gains", "least")  # in the state, after the stage index


@dataclass(frozen=True)
class ViolaJones(SlidingWindowProcedure):
    """Each round adds a stage.

    Attributes:
        initial_stump_count: The size of the first stage.
        growth: The ratio of a stage's size to the previous one's.
        max_stump_count: The maximum size of a stage.
        features: The number of random features that a stage selects from.
        recall: The fraction of faces that each stage must accept.
    """

    initial_stump_count: int
    growth: float
    max_stump_count: int
    features: int
    recall: float

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("initial_stump_count", "growth", "max_stump_count", "features"):
            check_range(name, getattr(self, name), 1)
        check_range("recall", self.recall, 0.5, 1)

    def build_classifier(self, state: State) -> HaarCascade:
        stage_count = sum(key.endswith(".cuts") for key in state)
        records = [[state[f"{index}.{key}"] for key in STAGE_KEYS] for index in range(stage_count)]
        stages = [
            Stage(features, thresholds, gains, min_sum.item()) for features, thresholds, gains, min_sum in records
        ]
        return HaarCascade(stages, float(state.get("slope", 0.0)))

    def fit_classifier(self, stage: StageContext, state: State, false_positives: np.ndarray) -> None:
        windows = compute_integral_images(np.concatenate([state["faces"], false_positives]))
        sums, is_accepted = self.build_classifier(state).compute_sums(windows)
        is_face = np.arange(len(windows)) < len(state["faces"])
        is_held_out = is_face & (np.arange(len(windows)) // 2 % HOLD_OUT_INTERVAL == 0)  # with their mirror images
        stump_count = min(self.max_stump_count, round(self.initial_stump_count * self.growth**stage.index))
        features = sample_features(self.features, stage.rng)
        values = windows[~is_held_out] @ compute_corner_weights(features).reshape(len(features), -1).T
        indices, thresholds, gains = fit_stumps(values, is_face[~is_held_out], sums[~is_held_out], stump_count)

        stumps = Stage(features[indices], thresholds, gains, 0.0)
        sums += stumps.compute_votes(windows[:, stumps.corners[0]].T)
        min_sum = np.quantile(sums[is_held_out & is_accepted], 1 - self.recall, method="lower") - 1e-3
        record = features[indices], thresholds, gains, np.array(min_sum)
        state |= {f"{stage.index}.{key}": value for key, value in zip(STAGE_KEYS, record, strict=True)}
        state["slope"] = np.array(MEDIAN_FACE_LOGIT / max(1.0, np.median(sums[is_held_out]) - min_sum))
        log.info(
            f"Stage {stage.index + 1}: {stump_count} stumps accept {(sums[~is_face] >= min_sum).mean():.0%} of "
            f"{len(false_positives)} false positives; "
            f"the cascade's recall on held-out faces is {(is_accepted & (sums >= min_sum))[is_held_out].mean():.1%}"
        )


def sample_features(feature_count: int, rng: np.random.Generator) -> np.ndarray:
    """Return rows for `compute_corner_weights`. Rectangle sizes are log-uniform."""
    grids = FEATURE_GRIDS[rng.integers(len(FEATURE_GRIDS), size=feature_count)]
    sizes = np.exp(rng.uniform(0.3, np.log(HAAR_WINDOW_SIZE // grids + 1))).astype(int)
    return np.hstack([rng.integers(HAAR_WINDOW_SIZE - grids * sizes + 1), sizes, grids])


def fit_stumps(values: np.ndarray, is_face: np.ndarray, sums: np.ndarray, stump_count: int) -> tuple[np.ndarray, ...]:
    """Gentle AdaBoost (Friedman et al., 2000) on `values [N, F]`, starting from `sums`, with balanced classes.

    Features are binned once, so the weighted histograms of an iteration are one sparse product; scikit-learn's
    `AdaBoostClassifier` would sort every feature in every iteration.

    Returns:
        Each stump's feature index, its threshold, and the gain that it adds above the threshold.
    """
    from scipy.sparse import csc_array

    sample_count, feature_count = values.shape
    bin_widths = (values.std(axis=0) + 1e-6) * (BIN_SPAN / BIN_COUNT)
    lower_bounds = values.mean(axis=0) - bin_widths * (BIN_COUNT / 2)
    bins = ((values - lower_bounds) / bin_widths).clip(0, BIN_COUNT - 1).astype(np.int32)
    row_indices = (np.arange(feature_count, dtype=np.int32) * BIN_COUNT + bins) * 2 + is_face[:, None]
    column_offsets = np.arange(sample_count + 1, dtype=np.int32) * feature_count
    one_hot_bins = csc_array(
        (np.ones(row_indices.size, np.float32), row_indices.ravel(), column_offsets),
        shape=(feature_count * BIN_COUNT * 2, sample_count),
    )
    sums, stumps = sums.astype(float), []
    for _ in range(stump_count):
        weights = np.empty(sample_count, np.float32)
        for mask, sign in ((is_face, -1), (~is_face, 1)):
            class_weights = np.exp(sign * sums[mask] - (sign * sums[mask]).max())
            weights[mask] = class_weights / class_weights.sum()
        cumulative = (one_hot_bins @ weights).reshape(feature_count, BIN_COUNT, 2).cumsum(axis=1)[:, :-1]
        total, difference = cumulative[..., 1] + cumulative[..., 0], cumulative[..., 1] - cumulative[..., 0]
        # The weighted mean label (+1 or -1) is difference / total below a threshold, -difference / (2 - total) above.
        gains = -difference * (1 / (total + 1e-3) + 1 / (2.001 - total))
        feature, last_bin = np.unravel_index((-difference * gains).argmax(), gains.shape)
        sums += gains[feature, last_bin] * (bins[:, feature] > last_bin)
        stumps.append((feature, lower_bounds[feature] + (last_bin + 1) * bin_widths[feature], gains[feature, last_bin]))
    feature_indices, thresholds, gains = np.array(stumps, np.float32).T
    return feature_indices.astype(int), thresholds, gains
