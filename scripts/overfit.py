"""Check that every model can learn: each must overfit a few real images, landmarks included, and export.

    python scripts/overfit.py DIR [MODEL ...]

DIR is a WIDER directory with RetinaFace's labels. The scores are on the training images.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

import numpy as np

from facetrain import configs
from facetrain.configuration.compose import compose_config
from facetrain.core.boxes import compute_box_areas, convert_to_xywh
from facetrain.core.image_io import read_image, write_image
from facetrain.core.image_ops import resize_image
from facetrain.datasets.formats.retinaface import RetinaFace
from facetrain.evaluation.reporting.tables import format_markdown_table
from facetrain.training.run import start_run

IMAGE_COUNT, IMAGE_SIZE, MIN_FACE_SIZE = 4, 128, 32
MIN_AP, MAX_LANDMARK_ERROR = 0.95, 0.05
# Every crop is the whole image, unchanged.
RECIPE = [
    "data=retinaface",
    "augment=scaled_square",
    "augment.crop.factors=[1.0]",
    f"augment.batches=[{{side:{IMAGE_SIZE},images:{IMAGE_COUNT}}}]",
    "+augment.flip_probability=0",
    "objective.landmark_loss.weight=0.5",
    "validation.checks=1",
    "cluster_anchors=false",
]


def write_dataset(source: Path, root: Path) -> None:
    """Write, as both splits, the first images whose top-left square contains large faces with landmarks."""
    records: list[str] = []
    for sample in RetinaFace(source).read_splits()[0]:
        if not len(sample.boxes) or not np.isfinite(sample.landmarks).all():
            continue
        image = read_image(sample.path)
        scale = IMAGE_SIZE / min(image.shape[:2])
        boxes, points = sample.boxes * scale, sample.landmarks * scale
        if boxes.max() > IMAGE_SIZE or compute_box_areas(boxes).min() < MIN_FACE_SIZE**2:
            continue
        name = f"{len(records)}.png"
        square = resize_image(image, scale)[:IMAGE_SIZE, :IMAGE_SIZE].copy()
        write_image(root / "train" / "images" / name, square)
        square[0, 0] ^= 1  # training skips an exact copy of a validation image
        write_image(root / "val" / "images" / name, square)
        rows = np.hstack([convert_to_xywh(boxes), np.pad(points, ((0, 0), (0, 0), (0, 1))).reshape(-1, 15)])
        records.append(f"# {name}\n" + "".join(" ".join(map(str, row)) + "\n" for row in rows))
        if len(records) == IMAGE_COUNT:
            break
    for split in ("train", "val"):
        (root / split / "label.txt").write_text("".join(records))


def main() -> None:
    names = sorted(path.stem for path in Path(configs.__path__[0], "model").glob("*.yaml"))
    network_names = [name for name in names if compose_config([f"model={name}"])["model"]]  # cascades have none
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("root", type=Path)
    parser.add_argument("models", nargs="*", default=network_names)
    parser.add_argument("--steps", type=int, default=150)
    args = parser.parse_args()

    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        write_dataset(args.root, Path(scratch, "data"))
        for model in args.models:
            paths = [f"data.root={scratch}/data", f"run_dir={scratch}/{model}"]
            run = start_run(compose_config([f"model={model}", f"steps={args.steps}", *RECIPE, *paths]))
            metrics = json.loads((run / "metrics.json").read_text())
            ap, error = metrics["ap_all"], metrics.get("landmark_error", np.nan)
            rows.append(
                [model, f"{ap:.3f}", f"{error:.3f}", "yes" if ap >= MIN_AP and error <= MAX_LANDMARK_ERROR else "NO"]
            )
    print(format_markdown_table(["Model", "AP of its ONNX file", "Landmark error", "Overfits"], rows))
    sys.exit(any(row[-1] == "NO" for row in rows))


if __name__ == "__main__":
    main()
