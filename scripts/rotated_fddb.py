"""Recall on FDDB's first fold, upright and with each image rotated by a random angle.

    python scripts/rotated_fddb.py FDDB_DIR [WEIGHTS] [--rotations 8]

A face is detected if a box has an IoU of at least 0.5 with the bounding box of its ellipse, at the model's threshold.
"""

import argparse
from collections.abc import Sequence
from pathlib import Path

import numpy as np

import facetrain
from facetrain.core.boxes import compute_iou
from facetrain.core.image_io import read_image
from facetrain.core.sample import Sample
from facetrain.datasets.public.fddb import FDDB
from facetrain.evaluation.reporting.tables import format_markdown_table
from facetrain.inference.tta.rotation import rotate_image, transform_detections

FIRST_FOLD_IMAGE_COUNT = 290


def measure_recall(detector: facetrain.Detector, samples: Sequence[Sample], angles: np.ndarray) -> list[str]:
    """Return the recall, the false positive count, and the fraction of predicted angles within 45 degrees."""
    is_detected, false_count, angle_errors = list[bool](), 0, list[float]()
    for sample, angle in zip(samples, angles.tolist(), strict=True):
        image, matrix = rotate_image(read_image(sample.path), -angle)
        faces = transform_detections(facetrain.Detections(sample.boxes, np.ones(len(sample.boxes))), matrix)
        detections = detector(image)
        is_match = compute_iou(faces.boxes, detections.boxes) >= 0.5
        is_detected += [any(row) for row in is_match]
        false_count += int((~is_match.any(axis=0)).sum())
        if detections.angles is not None:
            angle_errors += np.abs((detections.angles[is_match.any(axis=0)] - angle + 180) % 360 - 180).tolist()
    angle_accuracy = f"{np.mean(np.array(angle_errors) < 45):.3f}" if angle_errors else "-"
    return [f"{np.mean(is_detected):.3f}", str(false_count), angle_accuracy]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("fddb", type=Path)
    parser.add_argument("weights", nargs="?")
    parser.add_argument("--rotations", type=int, nargs="+", default=[8])
    args = parser.parse_args()

    samples, rows = FDDB(args.fddb).read_samples()[:FIRST_FOLD_IMAGE_COUNT], []
    random_angles = np.random.default_rng(0).uniform(-180, 180, len(samples))
    cases = [("upright", None), *(("rotated", rotations) for rotations in (None, *args.rotations))]
    for name, rotations in cases:
        detector = facetrain.load(args.weights, rotations=rotations)
        rows.append([name, str(rotations), *measure_recall(detector, samples, random_angles * (name == "rotated"))])
    print(format_markdown_table(["Images", "Rotations", "Recall", "False positives", "Angles within 45 degrees"], rows))


if __name__ == "__main__":
    main()
