"""95% confidence intervals."""

from collections.abc import Sequence

import numpy as np

TAIL_PROBABILITY = 0.025


def compute_difference_interval(
    baseline_values: Sequence[float], values: Sequence[float], image_deviations: np.ndarray
) -> tuple[float, float]:
    """Return the interval of `mean(values) - mean(baseline_values)`, where each value is one seed's metric.

    `image_deviations` are the errors of that difference under a paired bootstrap over images. Their percentile margins
    and the margin of Welch's t interval over seeds add in quadrature. A single value contributes no seed variance.
    """
    groups = [group for group in (baseline_values, values) if len(group) > 1]
    variances = np.array([np.var(group, ddof=1) / len(group) for group in groups])
    seed_margin = 0.0
    if variances.any():
        degrees_of_freedom = variances.sum() ** 2 / (variances**2 / [len(group) - 1 for group in groups]).sum()
        seed_margin = _compute_t_quantile(degrees_of_freedom) * np.sqrt(variances.sum())
    low_margin, high_margin = np.hypot(
        np.quantile(image_deviations, [TAIL_PROBABILITY, 1 - TAIL_PROBABILITY]), seed_margin
    )
    difference = np.mean(values) - np.mean(baseline_values)
    return float(difference - low_margin), float(difference + high_margin)


def compute_recall_interval(is_detected: np.ndarray, image_indices: np.ndarray) -> tuple[float, float]:
    """Return Wilson's interval of `is_detected.mean()`, with one row for each face.

    The faces of one image are correlated, so the sample size is the effective one under the cluster-robust variance.
    Where that variance is undefined, it is the number of images.
    """
    recall, face_count = is_detected.mean(), len(is_detected)
    residuals = np.bincount(np.unique(image_indices, return_inverse=True)[1], is_detected - recall)
    sample_size = image_count = len(residuals)
    if 0 < recall < 1 and image_count > 1:
        variance = (residuals**2).sum() / face_count**2 * image_count / (image_count - 1)
        sample_size = recall * (1 - recall) / max(variance, recall * (1 - recall) / face_count)
    ratio = _compute_t_quantile(max(1, image_count - 1)) ** 2 / sample_size
    margin = np.sqrt(ratio * recall * (1 - recall) + ratio**2 / 4)
    low, high = np.clip((recall + ratio / 2 + np.array([-margin, margin])) / (1 + ratio), 0, 1)
    return float(low), float(high)


def _compute_t_quantile(degrees_of_freedom: float) -> float:
    from scipy.special import stdtrit

    return float(stdtrit(degrees_of_freedom, 1 - TAIL_PROBABILITY))
