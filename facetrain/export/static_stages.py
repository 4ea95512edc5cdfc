"""A detector as one or two ONNX graphs in which every shape is static, for conversion to ncnn and LiteRT."""

from dataclasses import dataclass

import onnx
import torch
import torch.nn.functional as F
from onnxscript import ir, optimizer
from torch import Tensor, nn

from facetrain.core.errors import FacetrainError
from facetrain.export.graphs import trace_module
from facetrain.inference.backends.static import DENSE_STAGE, ROI_STAGE, STAGE_INPUT_NAMES, RoISettings, StaticManifest
from facetrain.models.backend import fuse_input_normalization
from facetrain.models.detectors.dense import DenseDetector
from facetrain.models.detectors.downscaled_pass import CandidateTensors, DownscaledPass
from facetrain.models.detectors.two_stage import TwoStageDetector
from facetrain.models.layers import PatchConv
from facetrain.models.roi.base import RoIFeatures
from facetrain.models.roi.crops import CropExtractor, compute_square_sizes, standardize_crops
from facetrain.models.roi.proposals import MIN_PRIORS_PER_PROPOSAL, NMS_IOU_THRESHOLD, Proposals, ThresholdSelector
from facetrain.storage.model_spec import ModelSpec

SUPPORTED_OUTPUT_NAMES = ("boxes", "scores", "landmarks", "class_ids")
MAX_FOLDED_VALUES = 1 << 30


@dataclass(frozen=True)
class StaticModel:
    """`graphs` has one entry for each stage. Their image inputs are float RGB `[1, 3, H, W]` from 0 to 255."""

    graphs: dict[str, onnx.ModelProto]
    manifest: StaticManifest


def trace_static_stages(network: DenseDetector, spec: ModelSpec) -> StaticModel:
    assert spec.input_size
    if unsupported_names := [name for name in network.output_names if name not in SUPPORTED_OUTPUT_NAMES]:
        raise FacetrainError(f"this model's {unsupported_names[0]} output is exported only to ONNX; use --format onnx")
    network, roi = fuse_input_normalization(network).cpu(), None
    dense, pixels = _DenseStage(network), torch.zeros(1, 3, *spec.input_size)
    stages: dict[str, tuple[nn.Module, list[Tensor]]] = {DENSE_STAGE: (dense, [pixels])}
    if isinstance(network, TwoStageDetector):
        selector, extractor = network.proposal_selector, network.roi_extractor
        if not (isinstance(selector, ThresholdSelector) and isinstance(extractor, CropExtractor)):
            raise FacetrainError("this model's RoI extractor has no form with static shapes; use --format onnx")
        roi = RoISettings(
            selector.score_threshold,
            NMS_IOU_THRESHOLD,
            1 + dense(pixels)["scores"].numel() // MIN_PRIORS_PER_PROPOSAL,
            extractor.crop_scale,
            extractor.size,
            extractor.min_face_size,
        )
        examples = [torch.zeros(1, 3, roi.crop_size, roi.crop_size), torch.zeros(1, 5)]
        stages[ROI_STAGE] = _RoIStage(network, roi), examples

    graphs, output_names = {}, {}
    for stage, (module, examples) in stages.items():
        output_names[stage] = list(module(*examples))
        graph = trace_module(module, dict(zip(STAGE_INPUT_NAMES[stage], examples, strict=True)), output_names[stage])
        graphs[stage] = _fold_constants(graph)
    return StaticModel(graphs, StaticManifest(spec, output_names, roi))


def _fold_constants(graph: onnx.ModelProto) -> onnx.ModelProto:
    """Fold the priors too, which are over the optimizer's default limits, and infer the shape of every value."""
    model = ir.from_proto(graph)
    optimizer.optimize_ir(
        model, input_size_limit=MAX_FOLDED_VALUES, output_size_limit=MAX_FOLDED_VALUES, should_fold=lambda _: True
    )
    return onnx.shape_inference.infer_shapes(ir.to_proto(model))


class _DenseStage(nn.Module):
    """The dense detector without its rewrites for ONNX Runtime, which reshape images. It modifies `network`."""

    def __init__(self, network: DenseDetector) -> None:
        super().__init__()
        self.network, self.normalizes_input, network.normalizes_input = network, network.normalizes_input, False
        for module in network.modules():
            if isinstance(module, PatchConv):
                module.__class__ = nn.Conv2d  # type: ignore[assignment]
        if (second_pass := network.second_pass) is not None:
            network.second_pass = _PooledPass(second_pass.downscale_factor, second_pass.min_face_size)

    def forward(self, pixels: Tensor) -> CandidateTensors:
        images = pixels.permute(0, 2, 3, 1)  # the optimizer cancels this with the network's inverse permutation
        candidates = self._detect(images)
        if self.network.second_pass:
            return self.network.second_pass.extend_candidates(candidates, self._detect, images, self.network.stride)
        return candidates

    def _detect(self, images: Tensor) -> CandidateTensors:
        if self.normalizes_input:
            mean, inverse_std = self.network.mean[None], self.network.inverse_std[None]
            images = ((images.permute(0, 3, 1, 2) - mean) * inverse_std).permute(0, 2, 3, 1)
        output = self.network(images)
        candidates = output.decode_candidates()
        return _collect_outputs(
            candidates["boxes"], candidates["scores"], candidates.get("landmarks"), output.class_id_logits
        )


class _PooledPass(DownscaledPass):
    def _downscale(self, images: Tensor, stride: int) -> Tensor:
        means = F.avg_pool2d(images.permute(0, 3, 1, 2), self.downscale_factor)
        return F.pad(means, (0, -means.shape[3] % stride, 0, -means.shape[2] % stride)).permute(0, 2, 3, 1)


class _RoIStage(nn.Module):
    """The second stage for one resampled `crop`, and its `proposal [1, 5]`: x1, y1, x2, y2 and the score."""

    def __init__(self, network: TwoStageDetector, roi: RoISettings) -> None:
        super().__init__()
        self.head, self.average_logits, self.min_face_size = network.roi_head, network.average_logits, roi.min_face_size

    def forward(self, crop: Tensor, proposal: Tensor) -> CandidateTensors:
        box, score = proposal[:, :4], proposal[:, 4:].clamp(1e-6, 1 - 1e-6)
        center, size = (box[:, :2] + box[:, 2:]) / 2, compute_square_sizes(box).clamp(min=self.min_face_size)
        rois = self.head(RoIFeatures(Proposals(torch.zeros(1), box), standardize_crops(crop), center, size))
        logits = rois.logits[:, None]
        if self.average_logits:
            logits = ((score / (1 - score)).log() + logits) / 2
        return _collect_outputs(rois.boxes, logits.sigmoid(), rois.landmarks, rois.class_id_logits)


def _collect_outputs(
    boxes: Tensor, scores: Tensor, landmarks: Tensor | None, class_logits: Tensor | None
) -> CandidateTensors:
    """Class logits replace `class_ids`, as ncnn has no integer tensors."""
    outputs = {"boxes": boxes, "scores": scores}
    if landmarks is not None:
        outputs["landmarks"] = landmarks.flatten(-2)
    if class_logits is not None:
        outputs["class_logits"] = class_logits
    return outputs
