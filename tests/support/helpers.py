"""What several test files build."""

import json
from pathlib import Path

import numpy as np
from matplotlib import cbook

from facetrain.core.detections import Detections
from facetrain.core.image_io import write_image

REPO = Path(__file__).resolve().parents[2]
PORTRAIT = Path(cbook.get_sample_data("grace_hopper.jpg", asfileobj=False))
PORTRAIT_FACE = np.array([[170, 110, 355, 335]], np.float32)
CASCADES = ["hog_svm", "mtcnn", "viola_jones"]
MODELS = sorted(path.stem for path in (REPO / "configs" / "model").glob("*.yaml") if path.stem not in CASCADES)


def read_metrics(directory):
    return json.loads((Path(directory) / "metrics.json").read_text())


def build_covered_mask(record):
    """The pixels inside the `blurred` boxes of a line of `detections.jsonl`."""
    mask = np.zeros((record["height"], record["width"]), bool)
    for left, top, right, bottom in record["blurred"]:
        mask[top:bottom, left:right] = True
    return mask


def create_random_boxes(rng, count, extent=100, max_size=40):
    corner = rng.uniform(0, extent, (count, 2))
    return np.hstack([corner, corner + rng.uniform(2, max_size, (count, 2))]).astype(np.float32)


def create_random_detections(rng, count):
    scores = np.sort(rng.uniform(0.01, 1, count))[::-1].astype(np.float32)
    return Detections(create_random_boxes(rng, count), scores, rng.uniform(0, 100, (count, 5, 2)).astype(np.float32))


def compute_reference_iou(a, b, plus=0):
    """The IoU of two boxes, on plain numbers."""
    a, b = [float(value) for value in a], [float(value) for value in b]
    width, height = min(a[2], b[2]) - max(a[0], b[0]) + plus, min(a[3], b[3]) - max(a[1], b[1]) + plus
    if width <= 0 or height <= 0:
        return 0.0
    area_a, area_b = ((box[2] - box[0] + plus) * (box[3] - box[1] + plus) for box in (a, b))
    return width * height / (area_a + area_b - width * height)


def write_wider(root, **splits):
    """A directory in WIDER's layout. Each split maps image names to their rows; the images are 96 x 64 noise."""
    rng = np.random.default_rng(0)
    (root / "wider_face_split").mkdir(parents=True)
    for split, images in splits.items():
        lines = []
        for name, rows in images.items():
            write_image(root / f"WIDER_{split}" / "images" / name, rng.integers(0, 256, (64, 96, 3), np.uint8))
            lines += [name, str(len(rows)), *rows]
        (root / "wider_face_split" / f"wider_face_{split}_bbx_gt.txt").write_text("\n".join(lines) + "\n")
    return root


def read_directory_contents(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}
