"""COCO's mask AP, computed by pycocotools."""

import io
from collections.abc import Sequence
from contextlib import redirect_stdout
from typing import Any

import numpy as np

from facetrain.core.detections import Detections
from facetrain.core.image_io import read_image_size
from facetrain.core.masks import MaskPatch, rasterize_mask
from facetrain.core.sample import Sample
from facetrain.evaluation.metrics.coco_matching import REPORTED_THRESHOLDS

Annotation = dict[str, Any]


def compute_mask_metrics(samples: Sequence[Sample], detections: Sequence[Detections]) -> dict[str, float]:
    """Return the class-agnostic mask APs, or nothing unless the detections have masks and some face has a polygon.

    A face without a polygon is an ignored region. There is no limit on the detections per image.
    """
    if all(faces.masks is None for faces in detections) or not any(_has_polygon(sample).any() for sample in samples):
        return {}
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    sizes = [sample.size or read_image_size(sample.path) for sample in samples]

    def build_dataset(annotations_by_image: Sequence[list[Annotation]]) -> COCO:
        annotations = [
            annotation | {"image_id": image_id, "category_id": 1, "area": 1}
            for image_id, image_annotations in enumerate(annotations_by_image)
            for annotation in image_annotations
        ]
        dataset = COCO()
        dataset.dataset = {
            "images": [{"id": index, "width": width, "height": height} for index, (width, height) in enumerate(sizes)],
            "annotations": [annotation | {"id": index} for index, annotation in enumerate(annotations, 1)],
            "categories": [{"id": 1}],
        }
        dataset.createIndex()
        return dataset

    with redirect_stdout(io.StringIO()):
        labels = build_dataset(list(map(_convert_labels, samples)))
        evaluation = COCOeval(labels, build_dataset(list(map(_convert_detections, detections, sizes))), "segm")
        evaluation.params.areaRng, evaluation.params.maxDets = [[0, np.inf]], [max(1, *map(len, detections))]
        evaluation.evaluate()
        evaluation.accumulate()
    aps = evaluation.eval["precision"][:, :, 0, 0, 0].mean(axis=1)
    metrics = {f"mask_{name}": float(aps[index]) for name, index in REPORTED_THRESHOLDS.items()}
    return metrics | {"mask_ap": float(aps.mean())}


def _has_polygon(sample: Sample) -> np.ndarray:
    if sample.polygons is None:
        return np.zeros(len(sample.boxes), bool)
    return ~sample.ignore & np.isfinite(sample.polygons).all(axis=(1, 2))


def _convert_labels(sample: Sample) -> list[Annotation]:
    outlines = sample.boxes[:, [0, 1, 2, 1, 2, 3, 0, 3]].tolist()
    annotations = [{"segmentation": [outline], "iscrowd": 1} for outline in outlines]
    if sample.polygons is not None:
        for index in np.flatnonzero(_has_polygon(sample)):
            annotations[index] = {"segmentation": [sample.polygons[index].ravel().tolist()], "iscrowd": 0}
    return annotations


def _convert_detections(faces: Detections, size: tuple[int, int]) -> list[Annotation]:
    rows = () if faces.masks is None else zip(faces.masks, faces.boxes, faces.scores.tolist(), strict=True)
    return [
        {"segmentation": encode_run_lengths(rasterize_mask(mask, box, *size), *size), "score": score}
        for mask, box, score in rows
    ]


def encode_run_lengths(patch: MaskPatch, width: int, height: int) -> Annotation:
    """Return COCO's uncompressed, column-major run lengths, in time proportional to the patch and not the image."""
    columns, rows = np.diff(patch.pixels.T, axis=1, prepend=False, append=False).nonzero()
    boundaries = (columns + patch.left) * height + rows + patch.top
    return {"size": [height, width], "counts": np.diff(boundaries, prepend=0, append=width * height).tolist()}
