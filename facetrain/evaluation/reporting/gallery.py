"""Thumbnails of the largest missed faces and the highest-scoring false positives."""

import base64
from collections.abc import Callable, Iterator
from typing import NamedTuple

import cv2
import numpy as np

from facetrain.core.boxes import compute_box_areas, convert_from_xywh
from facetrain.core.errors import FacetrainError
from facetrain.core.image_io import encode_image, read_image
from facetrain.evaluation.metrics.average_precision import MATCH_IOU_THRESHOLD
from facetrain.evaluation.reporting.error_analysis import BoxTable, ErrorAnalysis
from facetrain.media.crop import compute_square_window, warp_image

THUMBNAIL_COUNT, THUMBNAIL_SIZE, MARGIN = 32, 160, 0.6
LABEL_COLOR, PREDICTION_COLOR = (40, 220, 90), (255, 50, 50)
MIN_REPORTED_IOU = 0.1


class Thumbnail(NamedTuple):
    image_name: str
    caption: str
    base64_jpeg: str


def render_missed_faces(analysis: ErrorAnalysis, threshold: float) -> Iterator[Thumbnail]:
    faces = analysis.faces

    def format_caption(index: int) -> str:
        score, iou = faces.scores[index], faces.best_ious[index]
        reason = f"best IoU {iou:.2f}" if iou >= MIN_REPORTED_IOU else "no box nearby"
        height = faces.boxes[index, 3] - faces.boxes[index, 1]
        return f"{height:.0f} px, {f'score {score:.2f}' if np.isfinite(score) else reason}"

    order = np.argsort(-compute_box_areas(faces.boxes), kind="stable")
    return _render_thumbnails(analysis, threshold, faces, order[faces.scores[order] < threshold], format_caption)


def render_false_positives(analysis: ErrorAnalysis, threshold: float) -> Iterator[Thumbnail]:
    table = analysis.false_positives

    def format_caption(index: int) -> str:
        iou = table.best_ious[index]
        reason = f"IoU {iou:.2f}" if iou >= MIN_REPORTED_IOU else "no label nearby"
        return f"score {table.scores[index]:.2f}, {'duplicate' if iou >= MATCH_IOU_THRESHOLD else reason}"

    order = np.argsort(-table.scores, kind="stable")
    return _render_thumbnails(analysis, threshold, table, order[table.scores[order] >= threshold], format_caption)


def _render_thumbnails(
    analysis: ErrorAnalysis, threshold: float, table: BoxTable, order: np.ndarray, format_caption: Callable[[int], str]
) -> Iterator[Thumbnail]:
    """Render the first row of each image in `order`, up to `THUMBNAIL_COUNT`."""
    first_positions = np.sort(np.unique(table.image_indices[order], return_index=True)[1])
    for index in order[first_positions[:THUMBNAIL_COUNT]].tolist():
        image_index, caption = table.image_indices[index], format_caption(index)
        sample, rows = analysis.samples[image_index], analysis.predictions.rows[image_index]
        matrix = compute_square_window(table.boxes[index], THUMBNAIL_SIZE, MARGIN)
        try:
            image = warp_image(read_image(sample.path), matrix, THUMBNAIL_SIZE)
        except FacetrainError:
            yield Thumbnail(sample.name, f"{caption}; the image cannot be read", "")
            continue
        predicted_boxes = convert_from_xywh(rows[rows[:, 4] >= threshold])
        for color, boxes in ((LABEL_COLOR, sample.boxes), (PREDICTION_COLOR, predicted_boxes)):
            corners = np.nan_to_num(boxes.reshape(-1, 2, 2) * matrix[0, 0] + matrix[:, 2]).clip(-9, THUMBNAIL_SIZE + 9)
            for start, end in corners.round().astype(int).tolist():
                cv2.rectangle(image, start, end, color, 2)
        yield Thumbnail(sample.name, caption, base64.b64encode(encode_image(image, ".jpg")).decode())
