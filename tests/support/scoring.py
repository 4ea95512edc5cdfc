"""COCO label and prediction files for the evaluation tests."""

import contextlib
import io
import json
from pathlib import Path

import numpy as np
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from facetrain.core.file_io import write_file


def write_coco_set(rows_by_image_id, size=64, categories=None):
    """Write `set/` with blank images `0.png`, `1.png`, ... Each row is x y w h iscrowd category_id."""
    images = [{"id": image_id, "file_name": f"{index}.png"} for index, image_id in enumerate(rows_by_image_id)]
    rows = [(image_id, row) for image_id, rows in rows_by_image_id.items() for row in np.array(rows).tolist()]
    annotations = [
        {"id": i, "image_id": image_id, "category_id": int(row[5]), "bbox": row[:4], "area": 1, "iscrowd": int(row[4])}
        for i, (image_id, row) in enumerate(rows, 1)
    ]
    categories = [{"id": key, "name": name} for key, name in (categories or {0: "face"}).items()]
    content = {"images": images, "annotations": annotations, "categories": categories}
    write_file(Path("set/labels.json"), json.dumps(content))
    for index, image in enumerate(images):
        Image.new("L", (size, size), index).save(Path("set", image["file_name"]))
    return Path("set")


def write_coco_predictions(rows, **fields):
    """Write `predictions.json` from rows of image_id x y w h score. Each of `fields` has one value for each row."""
    entries = [
        {"image_id": row[0], "bbox": list(row[1:5]), "score": row[5]} | {key: fields[key][index] for key in fields}
        for index, row in enumerate(rows)
    ]
    write_file(Path("predictions.json"), json.dumps(entries))
    return Path("predictions.json")


def compute_reference_precision(predictions_path, use_categories=True):
    """Return pycocotools' precision `[IoU thresholds, recalls, categories]` on `set/`, with no limit on boxes."""
    with contextlib.redirect_stdout(io.StringIO()):
        labels = COCO("set/labels.json")
        evaluation = COCOeval(labels, labels.loadRes(str(predictions_path)), "bbox")
        evaluation.params.maxDets, evaluation.params.areaRng = [10_000], evaluation.params.areaRng[:1]
        evaluation.params.useCats = use_categories
        evaluation.evaluate(), evaluation.accumulate()
    return evaluation.eval["precision"][..., 0, 0]
