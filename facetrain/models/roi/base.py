"""What an RoI extractor and an RoI head return."""

from dataclasses import dataclass, field

from torch import Tensor

from facetrain.models.coders import BoxCoder
from facetrain.models.roi.proposals import Proposals


@dataclass(frozen=True)
class RoIFeatures:
    """The features of M proposals, and the reference boxes to which a head's offsets are relative."""

    proposals: Proposals
    values: Tensor  # [M, channels, size, size]
    centers: Tensor  # [M, 2]
    sizes: Tensor  # [M, 2], or [M, 1] for squares


@dataclass(frozen=True)
class RoIOutput:
    """The predictions for M proposals, in float32 and in pixels."""

    proposals: Proposals
    logits: Tensor  # [M], log-odds of a face
    boxes: Tensor  # [M, 4]
    landmarks: Tensor | None = None  # [M, 5, 2]
    class_id_logits: Tensor | None = None  # [M, class_count]
    box_offsets: Tensor | None = None  # [M, 4], `boxes` before decoding
    extras: dict[str, Tensor] = field(default_factory=dict)  # for a loss, or for the detector's `output_names`


def decode_rois(features: RoIFeatures, predictions: dict[str, Tensor], coder: BoxCoder) -> RoIOutput:
    """`predictions` has `[M, values]` tensors: `logits`, `boxes`, and optionally `landmarks` and `class_id_logits`."""
    predictions = {name: values.float() for name, values in predictions.items()}
    references, landmarks = (features.centers, features.sizes), predictions.get("landmarks")
    return RoIOutput(
        features.proposals,
        predictions["logits"].squeeze(1),
        coder.decode(predictions["boxes"], *references),
        None if landmarks is None else coder.decode_points(landmarks.unflatten(1, (5, 2)), *references),
        predictions.get("class_id_logits"),
        predictions["boxes"],
    )
