"""Per-image matches of an AP (`matches.npz`), and the paired bootstrap over images that they allow."""

import hashlib
import io
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from facetrain.core.errors import FacetrainError
from facetrain.core.file_io import write_file

THRESHOLD_COUNT = 1000
RESAMPLE_COUNT, RESAMPLES_PER_BATCH = 2000, 100
STORED_COLUMNS = {"image": np.int32, "step": np.int16, "hit": bool, "faces": np.int32}  # in the order of `Matches`


class Matches(NamedTuple):
    """One row for each true or false positive of an AP; `face_counts` has one row for each image."""

    image_indices: np.ndarray
    threshold_indices: np.ndarray  # of the first of `THRESHOLD_COUNT` descending thresholds that keeps the prediction
    is_true_positive: np.ndarray
    face_counts: np.ndarray

    @classmethod
    def from_scores(
        cls, image_indices: np.ndarray, scores: np.ndarray, is_true_positive: np.ndarray, face_counts: np.ndarray
    ) -> "Matches":
        """Quantize `scores` at evenly spaced quantiles of the true positives' scores."""
        keys = -scores[is_true_positive]
        quantiles = np.quantile(keys, np.linspace(0, 1, THRESHOLD_COUNT - 1)) if len(keys) else np.zeros(0)
        return cls(image_indices, np.searchsorted(quantiles, -scores), is_true_positive, face_counts)

    def compute_ap(self, weights: np.ndarray) -> np.ndarray:
        """Return the AP for each row of `weights [B, images]`, which holds the multiplicity of each image."""
        from scipy.sparse import csr_array

        indices, shape = (self.image_indices, self.threshold_indices), (len(self.face_counts), THRESHOLD_COUNT)
        true_counts, counts = (
            (weights @ csr_array((values, indices), shape=shape)).cumsum(axis=1)
            for values in (self.is_true_positive.astype(float), np.ones(len(self.image_indices)))
        )
        envelope = np.maximum.accumulate((true_counts / np.maximum(counts, 1))[:, ::-1], axis=1)[:, ::-1]
        areas = (np.diff(true_counts, axis=1, prepend=0) * envelope).sum(axis=1)
        return areas / np.maximum(weights @ self.face_counts, 1)

    def resample_deviations(self, resample_count: int = RESAMPLE_COUNT) -> np.ndarray:
        """Return each resample's AP minus the full set's. The resamples depend only on the image count."""
        image_count, rng = len(self.face_counts), np.random.default_rng(0)
        aps = [
            self.compute_ap(rng.multinomial(image_count, np.full(image_count, 1 / image_count), RESAMPLES_PER_BATCH))
            for _ in range(resample_count // RESAMPLES_PER_BATCH)
        ]
        return np.concatenate(aps) - self.compute_ap(np.ones((1, image_count)))


def write_matches(path: Path, matches_by_metric: Mapping[str, Matches], image_names: Sequence[str]) -> None:
    arrays: dict[str, Any] = {
        f"{metric}.{key}": column.astype(dtype)
        for metric, matches in matches_by_metric.items()
        for (key, dtype), column in zip(STORED_COLUMNS.items(), matches, strict=True)
    }
    content, names = io.BytesIO(), "\n".join(image_names).encode(errors="surrogateescape")
    np.savez(content, images=hashlib.sha256(names).hexdigest(), **arrays)
    write_file(path, content.getvalue())


def read_matches(path: Path) -> tuple[str, dict[str, Matches]]:
    """Return the digest of the image names, and the matches by metric."""
    try:
        with np.load(path, allow_pickle=False) as arrays:
            metrics = [key.removesuffix(".hit") for key in arrays if key.endswith(".hit")]
            matches = {metric: Matches(*(arrays[f"{metric}.{key}"] for key in STORED_COLUMNS)) for metric in metrics}
            return str(arrays["images"]), matches
    except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile) as error:
        raise FacetrainError(f"{path} is damaged; evaluate that model again") from error
