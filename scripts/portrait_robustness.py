"""Measure a detector's default settings on portraits that are sideways, half outside the frame, or in grayscale.

    python scripts/portrait_robustness.py WIDER_DIR [WEIGHTS ...]

A portrait is a WIDER validation image with one face, resized to a long side of 640. The face has at least 100 pixels,
and is labeled as sharp, unoccluded and in a typical pose.
"""

import argparse
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import cv2
import numpy as np

import facetrain
from facetrain.core.boxes import clip_boxes, compute_box_centers, compute_box_sizes, compute_iou
from facetrain.core.image_io import read_image
from facetrain.core.image_ops import resize_image, rotate_quarter_turns
from facetrain.core.sample import Sample
from facetrain.evaluation.benchmarks.registry import open_benchmark
from facetrain.evaluation.reporting.tables import format_markdown_table

MIN_FACE_SIZE, LONG_SIDE, MIN_IOU = 100, 640, 0.5


def is_portrait(sample: Sample) -> bool:
    is_plain = not any(sample.attributes[name].any() for name in ("blur", "occlusion", "pose"))
    return len(sample.boxes) == 1 and is_plain and compute_box_sizes(sample.boxes).min() >= MIN_FACE_SIZE


def generate_variants(image: np.ndarray, box: np.ndarray, index: int) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    """Yield each condition's name, image and `box [1, 4]`. `index` selects the direction and the edge."""
    yield "Upright", image, box
    yield "Grayscale", np.repeat(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)[..., None], 3, axis=2), box
    (height, width, _), (x1, y1, x2, y2) = image.shape, box[0]
    if index % 2:
        yield "Sideways", rotate_quarter_turns(image, 1), np.array([[height - y2, x1, height - y1, x2]])
    else:
        yield "Sideways", rotate_quarter_turns(image, 3), np.array([[y1, width - x2, y2, width - x1]])
    window, edge = [0, 0, width, height], index % 4
    window[edge] = int(compute_box_centers(box)[0, edge % 2])
    left, top, right, bottom = window
    visible_box = clip_boxes(box - [left, top, left, top], right - left, bottom - top)
    yield "Half outside", image[top:bottom, left:right], visible_box


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("wider", type=Path)
    parser.add_argument("weights", nargs="*", default=["kestrel"])
    args = parser.parse_args()

    samples = list(filter(is_portrait, open_benchmark("widerface", args.wider, images=True).samples))
    detectors, outcomes = {weights: facetrain.load(weights) for weights in args.weights}, defaultdict(list)
    for index, sample in enumerate(samples):
        image = read_image(sample.path)
        scale = LONG_SIDE / max(image.shape)
        for name, variant, box in generate_variants(resize_image(image, scale), sample.boxes * scale, index):
            for weights, detector in detectors.items():
                faces = detector(variant)
                is_found = bool((compute_iou(faces.boxes, box) >= MIN_IOU).any())
                outcomes[weights, name].append((is_found, len(faces) > is_found))
    rows = [[*key, *(f"{rate:.1%}" for rate in np.mean(values, axis=0))] for key, values in outcomes.items()]
    print(format_markdown_table(["Weights", f"{len(samples)} portraits", "Found", "With another box"], sorted(rows)))


if __name__ == "__main__":
    main()
