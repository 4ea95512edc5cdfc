"""The options of a job, and the names of its outputs."""

import os
from dataclasses import dataclass

from facetrain.core.alignment import TEMPLATE_SIZE
from facetrain.core.errors import FacetrainError
from facetrain.media.blur import BlurShape, BlurStyle, validate_blur_options
from facetrain.media.crop import validate_crop_options
from facetrain.media.streaming import RECONNECT_TIMEOUT, SEARCH_INTERVAL, validate_stream_options

RECORDS_NAME, CONTACT_SHEET_NAME = "detections.jsonl", "contact_sheet.html"
DRAWN, CROPS, ALIGNED, BLURRED = DIRECTORY_NAMES = "drawn", "crops", "aligned", "blurred"


@dataclass(frozen=True)
class JobOptions:
    """The keyword arguments of `detect_files`. Each is the `facetrain detect` flag of the same name.

    Attributes:
        draw: Write a copy with the faces drawn.
        crop: Write a square crop of each face, `crop_size` pixels wide, with `margin`.
        align: Write an aligned crop of each face, `align_size` pixels wide.
        blur: Write a copy with the faces covered: all that a high-recall search finds, regardless of `max_faces`.
        contact_sheet: Write a page that shows what `blur` covered.
        max_faces: Report only this many faces of each image or frame, by descending score.
        labels: A label file or directory, or a `detections.jsonl`, to take the boxes from in place of a detector.
        mute: Omit the audio from the copies of videos.
        track: See `detect_stream`, also for `search_interval`, `live` and `reconnect_timeout`.
    """

    draw: bool = False
    crop: bool = False
    align: bool = False
    blur: bool = False
    blur_style: BlurStyle = "blur"
    blur_shape: BlurShape = "box"
    contact_sheet: bool = False
    max_faces: int | None = None
    crop_size: int = 256
    margin: float = 0.25
    align_size: int = TEMPLATE_SIZE
    labels: str | os.PathLike[str] | None = None
    mute: bool = False
    track: bool = False
    search_interval: float = SEARCH_INTERVAL
    live: bool | None = None
    reconnect_timeout: float = RECONNECT_TIMEOUT

    def __post_init__(self) -> None:
        validate_crop_options(self.crop_size, self.margin)
        validate_crop_options(self.align_size)
        validate_blur_options(self.blur_style, self.blur_shape)
        validate_stream_options(self.search_interval, self.reconnect_timeout)
        if self.max_faces is not None and self.max_faces < 1:
            raise FacetrainError(f"max_faces must be >= 1, got {self.max_faces}")
        for name in ("blur_style", "blur_shape", "contact_sheet"):
            if not self.blur and getattr(self, name) != getattr(JobOptions, name):
                raise FacetrainError(f"--{name} has no effect without --blur; add --blur")
        if self.labels is not None and self.blur_shape == "mask":
            raise FacetrainError("--blur_shape mask needs a detector, and --labels runs none; choose another shape")
        if self.labels is not None and self.track:
            raise FacetrainError("--track needs a detector, and --labels runs none; remove --track")

    @property
    def directory_names(self) -> list[str]:
        flags = self.draw, self.crop, self.align, self.blur
        return [name for name, is_requested in zip(DIRECTORY_NAMES, flags, strict=True) if is_requested]

    @property
    def copy_directory_names(self) -> list[str]:
        return [name for name in self.directory_names if name in (DRAWN, BLURRED)]

    @property
    def crop_directory_names(self) -> list[str]:
        return [name for name in self.directory_names if name in (CROPS, ALIGNED)]
