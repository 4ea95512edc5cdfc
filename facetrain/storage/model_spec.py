"""The inference settings that checkpoints and exported files store with their weights."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from facetrain.core.errors import FacetrainError, get_first_line
from facetrain.core.image_ops import PADDING_MODES, pad_image
from facetrain.core.nms import SUPPRESSIONS

FORMAT = 1  # the version of the record and of the file around it
METADATA_KEY = "facetrain"


@dataclass(frozen=True)
class ModelSpec:
    """How to prepare a network's input and interpret its output.

    Attributes:
        stride: The input height and width are multiples of this.
        threshold: The default minimum score to report.
        suppression: The NMS variant; a key of `SUPPRESSIONS`.
        iou: The IoU threshold of NMS.
        largest_face: The maximum face size, in input pixels, that is detected reliably.
        input_size: Height and width, if the input shape is static.
        runtimes: Those on which export verified the file, in order of preference.
        origin: The training provenance.
        class_names: Indexed by `class_ids`; empty for a single-class model.
        padding: How an image is padded; a key of `PADDING_MODES`. It becomes `constant` with an `input_size`,
            as a wide band of repeated pixels hides faces.
    """

    stride: int
    threshold: float = 0.5
    suppression: str = "nms"
    iou: float = 0.3
    largest_face: int = 256
    input_size: list[int] | None = None
    runtimes: list[str] = field(default_factory=list)
    origin: dict[str, Any] = field(default_factory=dict)
    class_names: Sequence[str] = ()
    padding: str = "constant"

    def __post_init__(self) -> None:
        if self.suppression not in SUPPRESSIONS:
            raise FacetrainError(f"there is no suppression {self.suppression!r}; use {' or '.join(SUPPRESSIONS)}")
        for name, value, is_valid, requirement in (
            ("stride", self.stride, 1 <= self.stride <= 1024, "in [1, 1024]"),
            ("iou", self.iou, 0 < self.iou < 1, "in (0, 1)"),
            ("padding", self.padding, self.padding in PADDING_MODES, " or ".join(PADDING_MODES)),
            ("largest_face", self.largest_face, self.largest_face >= 16, ">= 16"),
        ):
            if not is_valid:
                raise FacetrainError(f"{name} must be {requirement}, got {value}")
        object.__setattr__(self, "class_names", tuple(map(str, self.class_names)))
        if self.input_size:
            object.__setattr__(self, "padding", "constant")

    def pad_input(self, image: np.ndarray) -> np.ndarray:
        """Pad `image` to `input_size`, within which it must fit, or else to a multiple of `stride`."""
        height_step, width_step = self.input_size or (self.stride, self.stride)
        return pad_image(image, height_step, width_step, self.padding)

    def to_json(self) -> str:
        record = {
            "stride": self.stride,
            "threshold": self.threshold,
            "suppression": self.suppression,
            "iou": self.iou,
            "largest_face": self.largest_face,
            "input_size": self.input_size,
            "runtimes": self.runtimes,
            "origin": self.origin,
            "format": FORMAT,
        }
        # 0.3.1 rejects unknown keys, and can run a file that needs neither of these.
        if self.class_names:
            record["class_names"] = self.class_names
        if self.padding != ModelSpec.padding:
            record["padding"] = self.padding
        return json.dumps(record)

    @classmethod
    def from_json(cls, text: str, source: object) -> "ModelSpec":
        """Read a stored spec. `source` names the file in errors."""
        try:
            record = json.loads(text)
            if record["format"] > FORMAT:
                raise FacetrainError(f"{source} has format {record['format']}, newer than {FORMAT}; upgrade facetrain")
            return cls(
                stride=record["stride"],
                threshold=record["threshold"],
                suppression=record["suppression"],
                iou=record["iou"],
                largest_face=record["largest_face"],
                input_size=record["input_size"],
                runtimes=record["runtimes"],
                origin=record["origin"],
                class_names=record.get("class_names", ()),
                padding=record.get("padding", cls.padding),
            )
        except (ValueError, TypeError, KeyError) as error:
            raise FacetrainError(f"{source} has damaged metadata ({get_first_line(error)}); export it again") from error
