"""The profile that `cv2.FaceDetectorYN` loads: YuNet's input, and its twelve undecoded outputs."""

from dataclasses import replace

import numpy as np
import onnx
import torch
from torch import Tensor, nn

from facetrain.core.errors import FacetrainError
from facetrain.export.graphs import serialize_with_spec, trace_module
from facetrain.export.parity import verify_candidates
from facetrain.inference.backends.sessions import OrtSession
from facetrain.inference.backends.third_party import STRIDES, YUNET_OUTPUTS, YuNetBackend, make_input_size_dynamic
from facetrain.models.backend import fuse_batch_norm
from facetrain.models.checkpoints import LoadedNetwork
from facetrain.models.detectors.dense import DenseDetector
from facetrain.storage.model_spec import ModelSpec


class _YuNetLayout(nn.Module):
    """Offsets are in strides, from the cell's corner. OpenCV's score is the square root of `cls` times `obj`."""

    def __init__(self, network: DenseDetector) -> None:
        super().__init__()
        self.network = network
        with torch.no_grad():  # OpenCV's input is BGR
            stem = next(layer for layer in network.backbone.modules() if isinstance(layer, nn.Conv2d))
            stem.weight.copy_(stem.weight.flip(1))
            network.mean, network.inverse_std = network.mean.flip(0)[None], network.inverse_std.flip(0)[None]

    def forward(self, pixels: Tensor) -> list[Tensor]:
        levels = self.network.head(
            self.network.extract_features((pixels - self.network.mean) * self.network.inverse_std)
        )
        pairs = [
            (level["class_logits"], level["objectness"]) if "objectness" in level else (level["logits"],) * 2
            for level in levels
        ]
        boxes = [level["boxes"] + torch.tensor([[[0.5, 0.5, 0, 0]]]) for level in levels]
        # OpenCV requires landmarks. A model without them puts all five at the center of the box.
        points = [
            level["landmarks"] + 0.5 if "landmarks" in level else torch.cat([box[..., :2]] * 5, dim=2)
            for level, box in zip(levels, boxes, strict=True)
        ]
        return [pair[index].sigmoid() for index in (0, 1) for pair in pairs] + boxes + points


def export_opencv(weights: LoadedNetwork) -> tuple[onnx.ModelProto, ModelSpec]:
    """Return a verified graph for any input size, and its spec.

    OpenCV 4 cannot load the Shape nodes of a dynamic graph, so a static one is exported and its axes renamed.
    """
    network = weights.network
    if network.class_count > 1:
        raise FacetrainError("cv2.FaceDetectorYN has no class output; export this model without --opencv")
    has_yunet_priors = network.priors.cells == [[(stride / 2, stride / 2, stride)] for stride in STRIDES]
    if network.second_pass or not (has_yunet_priors and network.coder.center_unit == network.coder.size_unit == 1):
        raise FacetrainError(
            "cv2.FaceDetectorYN decodes one point per cell at strides 8, 16 and 32, and this model's priors "
            "differ; export it without --opencv, or train model=yunet"
        )
    module = _YuNetLayout(fuse_batch_norm(network).cpu())
    model = make_input_size_dynamic(trace_module(module, {"input": torch.zeros(1, 3, 640, 640)}, YUNET_OUTPUTS))
    _make_prior_counts_dynamic(model)
    spec = replace(weights.spec, runtimes=[OrtSession.runtime])
    session = OrtSession(serialize_with_spec(model, spec), "the exported graph", device="cpu")
    verify_candidates(YuNetBackend(session), weights)
    return model, spec


def _make_prior_counts_dynamic(model: onnx.ModelProto) -> None:
    """The exporter has written each reshape's `[1, -1, values]` with the count for the size that it traced."""
    shapes = {node.input[1] for node in model.graph.node if node.op_type == "Reshape"}
    for tensor in model.graph.initializer:
        if tensor.name in shapes:
            value_count = onnx.numpy_helper.to_array(tensor)[-1]
            tensor.CopyFrom(onnx.numpy_helper.from_array(np.array([1, -1, value_count], np.int64), tensor.name))
