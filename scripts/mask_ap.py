"""Train `mask_rcnn` on synthetic scenes of star-shaped objects, and score its masks as `facetrain eval` does.

    python scripts/mask_ap.py OUTPUT_DIRECTORY [--steps N]

The scored scenes are neither trained nor validated on. The ellipses in the same boxes are the baseline.
"""

import argparse
import json
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np

import facetrain
from facetrain.core.image_io import write_image
from facetrain.evaluation.benchmarks.registry import open_benchmark
from facetrain.evaluation.evaluator import format_metrics
from facetrain.evaluation.metrics.masks import compute_mask_metrics

SCENE_SIZE, CELL_SIZE, ANNOTATION_FILE = 192, 96, "_annotations.coco.json"


def write_scenes(directory: Path, count: int, rng: np.random.Generator) -> None:
    """Write a COCO data set with one star of three to five points in each cell of each scene."""
    images, annotations = [], list[dict]()
    for image_id in range(count):
        image = cv2.resize(rng.integers(0, 150, (12, 12, 3), np.uint8), (SCENE_SIZE, SCENE_SIZE))
        for cell in np.ndindex(2, 2):
            radius, point_count = rng.uniform(24, 44), rng.integers(3, 6)
            center = CELL_SIZE * np.array(cell) + rng.uniform(radius, CELL_SIZE - radius, 2)
            angles = rng.uniform(0, 2 * np.pi) + np.arange(2 * point_count) * np.pi / point_count
            radii = radius * np.tile([1, rng.uniform(0.35, 0.5)], point_count)
            polygon = center + radii[:, None] * np.column_stack([np.cos(angles), np.sin(angles)])
            cv2.fillPoly(image, [np.round(polygon - 0.5).astype(np.int32)], rng.integers(130, 256, 3).tolist())
            annotation: dict = {"id": len(annotations) + 1, "image_id": image_id, "category_id": 1, "iscrowd": 0}
            annotation |= {"bbox": [*polygon.min(axis=0), *np.ptp(polygon, axis=0)], "area": radius**2}
            annotations.append(annotation | {"segmentation": [polygon.ravel().tolist()]})
        write_image(directory / f"{image_id}.png", image)
        images.append({"id": image_id, "file_name": f"{image_id}.png", "width": SCENE_SIZE, "height": SCENE_SIZE})
    content = {"info": {}, "images": images, "annotations": annotations, "categories": [{"id": 1, "name": "face"}]}
    (directory / ANNOTATION_FILE).write_text(json.dumps(content))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("--steps", type=int, default=300)
    args = parser.parse_args()

    root, rng = args.output_directory, np.random.default_rng(0)
    for split, count in (("data/train", 200), ("data/valid", 10), ("held_out/valid", 50)):
        write_scenes(root / split, count, rng)
    overrides = ["model=mask_rcnn", "data=coco", f"data.root={root / 'data'}", f"steps={args.steps}"]
    overrides += ["augment.batches=[{side:128,images:4}]", "augment.crop.min_face_size=36", "validation.checks=1"]
    detector = facetrain.load(facetrain.train_model(overrides, run_directory=root / "run").directory, threshold=0.02)

    samples = open_benchmark("coco", root / "held_out", images=True).samples
    detections, steps = [detector(sample.path) for sample in samples], np.linspace(-1, 1, 28)
    ellipse = (np.hypot(steps, steps[:, None]) <= 1).astype(np.float32)
    ellipses = [replace(faces, masks=np.tile(ellipse, (len(faces), 1, 1))) for faces in detections]
    for name, predictions in (("predicted", detections), ("ellipse", ellipses)):
        print(f"{name} masks: {format_metrics(compute_mask_metrics(samples, predictions))}")


if __name__ == "__main__":
    main()
