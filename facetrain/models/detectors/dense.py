"""One-stage detectors, which are also the proposal networks of two-stage detectors."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from facetrain.core.errors import FacetrainError
from facetrain.models.coders import BoxCoder
from facetrain.models.detectors.downscaled_pass import CandidateTensors, DownscaledPass
from facetrain.models.heads import ClassHead
from facetrain.models.priors import PriorGenerator, PriorGrid
from facetrain.models.roi.base import RoIOutput
from facetrain.models.roi.proposals import LabeledBoxes

NeckFactory = Callable[[Sequence[int]], nn.Module]


@dataclass(frozen=True)
class DenseOutput:
    """The predictions of K priors in each of N images, in float32."""

    logits: Tensor  # [N, K], log-odds of a face
    boxes: Tensor  # [N, K, 4], offsets
    landmarks: Tensor | None  # [N, K, 5, 2], offsets
    priors: PriorGrid
    coder: BoxCoder
    extras: dict[str, Tensor]  # [N, K, values] each; only losses read them
    levels: Sequence[Tensor] = ()  # the head's input
    class_id_logits: Tensor | None = None  # [N, K, class_count]
    rois: RoIOutput | None = None  # of a two-stage detector in training mode

    def decoded(self, image_indices: Tensor, prior_indices: Tensor) -> Tensor:
        """Return the predicted boxes, in pixels, of the given (image, prior) pairs."""
        priors = self.priors.centers[prior_indices], self.priors.sizes[prior_indices]
        return self.coder.decode(self.boxes[image_indices, prior_indices], *priors)

    def decode_candidates(self) -> CandidateTensors:
        priors = self.priors.centers, self.priors.sizes
        candidates = {"boxes": self.coder.decode(self.boxes, *priors), "scores": self.logits.sigmoid()}
        if self.landmarks is not None:
            candidates["landmarks"] = self.coder.decode_points(self.landmarks, *priors)
        if self.class_id_logits is not None:
            candidates["class_ids"] = self.class_id_logits.argmax(dim=2)
        return candidates


class DenseDetector(nn.Module):
    """Maps uint8 RGB images `[N, H, W, 3]`, with H and W multiples of `stride`, to a `DenseOutput`.

    Args:
        backbone: Returns a list of feature maps, and has `channels` and `strides`.
        neck: Called with the backbone's channels; the module has `channels`. None omits the neck.
        head: Called with the channels and the priors per cell of each level.
        priors: One grid for each level of the neck, or else of the backbone.
        coder: Converts between offsets and pixels.
        mean: Subtracted from the pixels.
        std: Divides the result.
        second_pass: Detects faces that are too large for the network, at inference only.
        class_count: Above 1, each face is also classified.
    """

    mean: Tensor
    inverse_std: Tensor

    def __init__(
        self,
        backbone: nn.Module,
        neck: NeckFactory | None,
        head: Callable[[Sequence[int], Sequence[int]], nn.Module],
        priors: PriorGenerator,
        coder: BoxCoder,
        mean: Sequence[float] = (123.675, 116.28, 103.53),  # ImageNet's, which pretrained backbones expect
        std: Sequence[float] = (58.395, 57.12, 57.375),
        second_pass: DownscaledPass | None = None,
        class_count: int = 1,
    ) -> None:
        super().__init__()
        strides = _get_level_attribute(backbone, "strides")
        self.backbone, self.priors, self.coder, self.stride = backbone, priors, coder, max(strides)
        self.neck, self.channels = build_neck(backbone, neck)
        if strides[: len(self.channels)] != priors.strides:
            raise FacetrainError(
                f"the backbone's maps are at strides {strides} but the priors are at {priors.strides}; "
                "choose another backbone, or set model.priors to match"
            )
        if neck and any(coarse != 2 * fine for fine, coarse in pairwise(strides)):
            raise FacetrainError(f"a neck needs each stride to be twice the last, not {strides}; set model.neck=null")
        self.head = head(self.channels, priors.per_cell)
        self.class_head = ClassHead(self.channels, priors.per_cell, class_count) if class_count > 1 else None
        self.second_pass, self.class_count, self.normalizes_input = second_pass, class_count, True
        self.is_one_graph = True  # whether it exports as one ONNX graph
        self.embedded_config: dict[str, Any] = {}  # replaces the config's references to files, in a checkpoint
        self.register_buffer("mean", torch.tensor(mean, dtype=torch.float32)[:, None, None])
        self.register_buffer("inverse_std", 1 / torch.tensor(std, dtype=torch.float32)[:, None, None])

    @property
    def parameter_count(self) -> int:
        return sum(parameter.numel() for parameter in self.parameters())

    @property
    def has_landmarks(self) -> bool:
        return any("landmarks" in name for name, _ in self.named_parameters() if not name.startswith("proposer."))

    @property
    def output_names(self) -> tuple[str, ...]:
        """The names of the tensors that `candidates` returns."""
        return "boxes", "scores", *["landmarks"] * self.has_landmarks, *["class_ids"] * (self.class_count > 1)

    def normalize_images(self, images: Tensor) -> Tensor:
        """Return the backbone's input: float `[N, 3, H, W]` in channels-last layout."""
        if not self.normalizes_input:
            return images.permute(0, 3, 1, 2).float()
        # Operates on whole rows, as broadcasting over a last axis of size 3 is slow in every runtime.
        scale, shift = (
            values.flatten().repeat(images.shape[2]) for values in (self.inverse_std, -self.mean * self.inverse_std)
        )
        rows = torch.addcmul(shift, images.flatten(2).float(), scale)
        return rows.reshape(images.shape).permute(0, 3, 1, 2)

    def extract_features(self, pixels: Tensor) -> list[Tensor]:
        """Return the head's input levels for normalized `pixels`."""
        return self.neck(self.backbone(pixels))

    def forward(self, images: Tensor, targets: LabeledBoxes | None = None) -> DenseOutput:
        """Only a two-stage detector reads `targets`, to sample its proposals."""
        return self.predict_dense(images)

    def predict_dense(self, images: Tensor) -> DenseOutput:
        levels = self.extract_features(self.normalize_images(images))
        outputs = self.head(levels)
        flat = {name: torch.cat([output[name] for output in outputs], dim=1) for name in outputs[0]}
        logits, boxes = flat.pop("logits").squeeze(2), flat.pop("boxes")
        landmarks = flat.pop("landmarks").unflatten(2, (5, 2)) if "landmarks" in flat else None
        class_id_logits = self.class_head(levels) if self.class_head else None
        return DenseOutput(logits, boxes, landmarks, self.priors(levels), self.coder, flat, levels, class_id_logits)

    def predict_candidates(self, images: Tensor) -> tuple[Tensor, ...]:
        """Return the `CandidateTensors` in the order of `output_names`. This method is what is exported."""
        output = self(images)
        candidates = output.decode_candidates()
        if self.second_pass:
            candidates = self.second_pass.extend_candidates(
                candidates, lambda downscaled: self(downscaled).decode_candidates(), images, self.stride
            )
        candidates = self.refine_candidates(images, output.levels, candidates)
        return tuple(candidates[name] for name in self.output_names)

    def refine_candidates(self, images: Tensor, levels: Sequence[Tensor], dense: CandidateTensors) -> CandidateTensors:
        """Apply the second stage, if the detector has one."""
        return dense


def build_neck(backbone: nn.Module, factory: NeckFactory | None) -> tuple[nn.Module, list[int]]:
    """Return the neck and the channels of its output levels."""
    channels = _get_level_attribute(backbone, "channels")
    if factory is None:
        return nn.Identity(), channels
    neck = factory(channels)
    return neck, _get_level_attribute(neck, "channels")


def _get_level_attribute(module: nn.Module, name: str) -> list[int]:
    if not hasattr(module, name):
        raise FacetrainError(f"{type(module).__name__} has no `{name}`; give it a list with one entry for each map")
    return list(getattr(module, name))
