"""The standard ONNX file: uint8 images in, decoded candidates out."""

from dataclasses import replace
from typing import Any

import numpy as np
import onnx
import torch
from torch import Tensor, nn
from torch.export import Dim

from facetrain.core.errors import FacetrainError
from facetrain.export.graphs import serialize_with_spec, trace_module
from facetrain.export.parity import verify_candidates
from facetrain.inference.backends.onnx import OnnxBackend
from facetrain.inference.backends.proposal_threshold import PROPOSAL_THRESHOLD_NAME
from facetrain.inference.backends.sessions import OrtSession
from facetrain.models.backend import fuse_input_normalization
from facetrain.models.checkpoints import LoadedNetwork
from facetrain.models.detectors.dense import DenseDetector
from facetrain.models.detectors.two_stage import TwoStageDetector
from facetrain.storage.model_spec import ModelSpec


class _CandidateModule(nn.Module):
    def __init__(self, network: DenseDetector) -> None:
        super().__init__()
        self.network = network

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        return self.network.predict_candidates(images)


def export_onnx(weights: LoadedNetwork, size: tuple[int, int] | None = None) -> tuple[onnx.ModelProto, ModelSpec]:
    """Return a verified graph and its spec. With `size`, a multiple of the stride, it takes one image of that size."""
    if not weights.network.is_one_graph:
        raise FacetrainError("this network's proposer is outside its graph; name its run directory, or export it")
    stride, module = weights.spec.stride, _CandidateModule(fuse_input_normalization(weights.network).cpu())
    example = torch.zeros((1, *size, 3) if size else (2, 5 * stride, 7 * stride, 3), dtype=torch.uint8)
    axes = [] if size else [build_image_axes(stride)]
    model = trace_module(module, {"images": example}, weights.network.output_names, *axes)
    if not size:
        _name_axes(model.graph.input[0], "batch", "height", "width")
        for output in model.graph.output:
            _name_axes(output, "batch", "priors")
    if isinstance(network := weights.network, TwoStageDetector) and network.average_logits:
        name_proposal_threshold(model.graph, getattr(network.proposal_selector, "score_threshold", None))

    origin = weights.spec.origin | {"parameters": weights.network.parameter_count}
    spec = replace(weights.spec, input_size=list(size) if size else None, runtimes=[OrtSession.runtime], origin=origin)
    session = OrtSession(serialize_with_spec(model, spec), "the exported graph", device="cpu")
    verify_candidates(OnnxBackend(session), weights)
    return model, spec


def build_image_axes(stride: int) -> dict[int, Any]:
    """Return the dynamic axes of `images [N, H, W, 3]`."""
    return {0: Dim("batch"), 1: stride * Dim("rows", min=2), 2: stride * Dim("columns", min=2)}


def name_proposal_threshold(graph: onnx.GraphProto, threshold: float | None) -> None:
    """Give the comparisons with `threshold` an initializer of their own, for `raise_proposal_threshold`."""
    value = np.array(threshold, np.float32)
    names = {t.name for t in graph.initializer if not t.dims and onnx.numpy_helper.to_array(t) == value}
    if comparisons := [node for node in graph.node if node.op_type == "GreaterOrEqual" and node.input[1] in names]:
        graph.initializer.append(onnx.numpy_helper.from_array(value, PROPOSAL_THRESHOLD_NAME))
        for node in comparisons:
            node.input[1] = PROPOSAL_THRESHOLD_NAME
        unused_names = names - {name for node in graph.node for name in node.input}
        for tensor in [tensor for tensor in graph.initializer if tensor.name in unused_names]:
            graph.initializer.remove(tensor)


def _name_axes(value: onnx.ValueInfoProto, *names: str) -> None:
    for axis, name in zip(value.type.tensor_type.shape.dim, names, strict=False):
        axis.dim_param = name
