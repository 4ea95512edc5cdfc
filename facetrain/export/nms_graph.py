"""Thresholding and NMS as ONNX operators. The result equals that of `core.nms`, for every variant that networks use."""

from dataclasses import replace
from typing import Any

import numpy as np
import onnx
from onnxscript import GraphBuilder, ir

from facetrain.core.errors import FacetrainError
from facetrain.core.nms import MIN_CONTAINED_FRACTION, MIN_CONTAINING_FACE_SIZE
from facetrain.export.graphs import remove_annotations
from facetrain.inference.backends.onnx import DETECTIONS_OUTPUT, NMS_KEY
from facetrain.inference.backends.sessions import OrtSession
from facetrain.storage.model_spec import ModelSpec

FLOAT, INT64 = onnx.TensorProto.FLOAT, onnx.TensorProto.INT64
MAX_BOX_COUNT = 2**31 - 1
EPSILON = 1e-12


def append_nms(model: onnx.ModelProto, spec: ModelSpec) -> tuple[onnx.ModelProto, ModelSpec]:
    """Replace the outputs by `detections [N, M, 15]`. Others, such as `class_ids`, are kept for the same rows.

    M is the largest face count in the batch, and at least 1. In comments, C counts the candidates that reach
    `spec.threshold` and S those that NMS selects, both over the whole batch.
    """
    if spec.suppression == "nested":
        raise FacetrainError("suppression nested has no ONNX form; export without --nms")
    editable = ir.from_proto(model)
    graph = editable.graph
    op, outputs = GraphBuilder(graph).op, {str(value.name): value for value in graph.outputs}
    for name, value in outputs.items():
        value.name = f"prior_{name}"
    has_landmarks, threshold = "landmarks" in outputs, np.float32(spec.threshold)

    # Each image gets a last candidate without area, so that no tensor is empty. It is dropped at the end.
    prior_count = op.Shape(outputs["scores"], start=1, end=2)
    padded = {
        name: op.Pad(value, [0, 1], float(threshold) if name == "scores" else None, [1])
        for name, value in outputs.items()
    }
    selected = op.NonMaxSuppression(
        padded["boxes"],
        op.Unsqueeze(padded["scores"], [1]),
        [MAX_BOX_COUNT],
        [spec.iou],
        [float(np.nextafter(threshold, np.float32(-1)))],  # the operator's comparison is strict
    )
    positions = op.Gather(selected, [0, 2], axis=1)  # [S, 2], image and prior
    image_indices, prior_indices = op.Split(positions, axis=1, num_outputs=2, _outputs=2)
    scores, values = _gather_rows(op, padded, positions)
    if spec.suppression != "nms":
        values = _blend_clusters(op, padded, positions, _get_columns(op, values, 0, 4), spec)
    boxes = _get_columns(op, values, 0, 4)
    is_face = op.Less(prior_indices, prior_count)
    if spec.suppression == "blend_whole":
        is_face = op.And(is_face, op.Not(_find_contained_boxes(op, boxes, scores, image_indices)))
    rows = op.Concat(boxes, scores, *([_get_columns(op, values, 4, 14)] if has_landmarks else []), axis=1)

    batch_indices = op.Range(0, op.Squeeze(op.Shape(outputs["scores"], end=1)), 1)
    membership = op.Transpose(op.Cast(op.And(op.Equal(image_indices, batch_indices), is_face), to=FLOAT))  # [N, S]
    face_count = op.Cast(op.Max(op.ReduceMax(op.ReduceSum(membership, [1]), keepdims=0), [1.0]), to=INT64)
    top_scores, order = op.TopK(op.Mul(membership, op.Transpose(scores)), face_count, _outputs=2)
    rows = op.Where(op.Unsqueeze(op.Greater(top_scores, 0.0), [2]), op.Gather(rows, order), 0.0)
    results = {DETECTIONS_OUTPUT: rows if has_landmarks else op.Pad(rows, [0, 10], None, [2])}
    shapes: dict[str, Any] = {DETECTIONS_OUTPUT: (ir.DataType.FLOAT, [15])}
    for name, value in outputs.items():
        if name not in ("boxes", "scores", "landmarks"):
            assert value.shape is not None
            results[name] = op.GatherND(padded[name], op.Gather(positions, order))
            shapes[name] = value.dtype, list(value.shape)[2:]

    graph.outputs.clear()
    for name, value in results.items():
        value.name, value.dtype = name, shapes[name][0]
        value.shape = ir.Shape([1 if spec.input_size else "batch", "faces", *shapes[name][1]])
        graph.outputs.append(value)
    model = ir.to_proto(editable)
    remove_annotations(model.graph)
    origin = spec.origin | {NMS_KEY: {"landmarks": has_landmarks}}
    return model, replace(spec, origin=origin, runtimes=[OrtSession.runtime])


def _gather_rows(op: Any, outputs: dict[str, ir.Value], positions: ir.Value) -> tuple[ir.Value, ir.Value]:
    """Return the scores `[R, 1]` at `positions [R, 2]`, and their boxes and landmarks as `[R, 4]` or `[R, 14]`."""
    rows = {
        name: op.Flatten(op.GatherND(outputs[name], positions))
        for name in ("scores", "boxes", "landmarks")
        if name in outputs
    }
    return rows.pop("scores"), op.Concat(*rows.values(), axis=1)


def _blend_clusters(
    op: Any, outputs: dict[str, ir.Value], positions: ir.Value, boxes: ir.Value, spec: ModelSpec
) -> ir.Value:
    """Assign each candidate to the first of `boxes` that it overlaps, and return the score-weighted means."""
    candidate_positions = op.Transpose(op.NonZero(op.GreaterOrEqual(outputs["scores"], spec.threshold)))
    scores, values = _gather_rows(op, outputs, candidate_positions)
    candidate_boxes = _get_columns(op, values, 0, 4)
    intersections = _compute_intersections(op, boxes, candidate_boxes)  # [S, C]
    area_sums = op.Add(_compute_areas(op, boxes), op.Transpose(_compute_areas(op, candidate_boxes)))
    overlaps = op.Greater(intersections, op.Mul(op.Sub(area_sums, intersections), spec.iou))
    is_same_image, is_same_prior = (
        op.Equal(_get_columns(op, positions, i, i + 1), op.Transpose(_get_columns(op, candidate_positions, i, i + 1)))
        for i in (0, 1)
    )
    matches = op.Cast(op.And(is_same_image, op.Or(overlaps, is_same_prior)), to=FLOAT)
    weights = op.Where(op.Equal(op.CumSum(matches, 0), 1.0), op.Mul(matches, op.Transpose(scores)), 0.0)
    return op.Div(op.MatMul(weights, values), op.Max(op.ReduceSum(weights, [1]), EPSILON))


def _find_contained_boxes(op: Any, boxes: ir.Value, scores: ir.Value, image_indices: ir.Value) -> ir.Value:
    """Return `[S, 1]`: whether a box is inside a large box of the same image that has a higher score."""
    areas, sizes = _compute_areas(op, boxes), op.ReduceMax(_compute_sizes(op, boxes), [1])
    conditions = op.Equal(image_indices, op.Transpose(image_indices))
    for condition in (
        op.Greater(_compute_intersections(op, boxes, boxes), op.Mul(areas, MIN_CONTAINED_FRACTION)),
        op.Less(op.Mul(areas, 2.0), op.Transpose(areas)),
        op.Less(scores, op.Transpose(scores)),
        op.GreaterOrEqual(op.Transpose(sizes), float(MIN_CONTAINING_FACE_SIZE)),
    ):
        conditions = op.And(conditions, condition)
    return op.Greater(op.ReduceSum(op.Cast(conditions, to=FLOAT), [1]), 0.0)


def _compute_intersections(op: Any, a: ir.Value, b: ir.Value) -> ir.Value:
    def combine(function: Any, column: int) -> ir.Value:
        return function(_get_columns(op, a, column, column + 1), op.Transpose(_get_columns(op, b, column, column + 1)))

    return op.Mul(*(op.Relu(op.Sub(combine(op.Min, axis + 2), combine(op.Max, axis))) for axis in (0, 1)))


def _compute_sizes(op: Any, boxes: ir.Value) -> ir.Value:
    return op.Sub(_get_columns(op, boxes, 2, 4), _get_columns(op, boxes, 0, 2))


def _compute_areas(op: Any, boxes: ir.Value) -> ir.Value:
    return op.ReduceProd(_compute_sizes(op, boxes), [1])


def _get_columns(op: Any, rows: ir.Value, start: int, stop: int) -> ir.Value:
    return op.Slice(rows, [start], [stop], [1])
