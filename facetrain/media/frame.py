"""A decoded video frame, and the conversions between its pixel formats."""

import threading
from dataclasses import dataclass, replace
from typing import Any

import av
import cv2
import numpy as np
from av.video.reformatter import VideoReformatter

from facetrain.core.image_ops import rotate_quarter_turns

COLOR_TAGS = ("color_range", "colorspace", "color_primaries", "color_trc")
RGB_COLORSPACE, BT601_COLORSPACE, LIMITED_RANGE, FULL_RANGE = 0, 6, 1, 2  # FFmpeg's values

_thread_state = threading.local()


@dataclass
class Frame:
    """One frame of a video. Its methods take and return pixels oriented as a player shows them.

    Attributes:
        stored: The pixels as 8-bit YUV 4:2:0, in their stored orientation.
        index: The number of earlier frames, dropped ones included.
        turn_count: A player rotates `stored` counter-clockwise by this many quarter turns.
        is_mirrored: It then flips the result horizontally.
    """

    stored: av.VideoFrame
    index: int
    turn_count: int
    is_mirrored: bool

    @property
    def time(self) -> float:
        return self.stored.time or 0.0

    @property
    def size(self) -> tuple[int, int]:
        """Width and height."""
        width, height = self.stored.width, self.stored.height
        return (height, width) if self.turn_count % 2 else (width, height)

    @property
    def black(self) -> tuple[int, int, int]:
        """The Y, U and V values of black."""
        return 0 if self.stored.color_range == FULL_RANGE else 16, 128, 128

    def to_rgb(self) -> np.ndarray:
        pixels = rotate_quarter_turns(reformat_frame(self.stored, "rgb24").to_ndarray(), -self.turn_count)
        return cv2.flip(pixels, 1) if self.is_mirrored else pixels

    def get_planes(self) -> list[np.ndarray]:
        """Writable views of the Y, U and V planes."""
        self.stored.make_writable()  # the decoder may still predict other frames from it
        planes: Any = self.stored.planes
        arrays = (np.frombuffer(p, np.uint8).reshape(-1, p.line_size)[: p.height, : p.width] for p in planes)
        return [np.rot90(array, self.turn_count)[:, :: -1 if self.is_mirrored else 1] for array in arrays]

    def replace_pixels(self, rgb: np.ndarray) -> "Frame":
        pixels = rotate_quarter_turns(cv2.flip(rgb, 1) if self.is_mirrored else rgb, self.turn_count)
        return replace(self, stored=convert_from_rgb(pixels, self.stored, self.stored.format.name))


def reformat_frame(frame: av.VideoFrame, pixel_format: str, **options: Any) -> av.VideoFrame:
    """`frame.reformat` with a scaler that this thread reuses. At 1080p, a new one costs as much as ten conversions."""
    reformatters, key = vars(_thread_state), f"{frame.format.name}:{pixel_format}"
    if key not in reformatters:
        reformatters[key] = VideoReformatter()
    return reformatters[key].reformat(frame, format=pixel_format, threads=1, **options)


def convert_from_rgb(rgb: np.ndarray, template: av.VideoFrame, pixel_format: str) -> av.VideoFrame:
    """A YUV frame of `rgb` with the timing and the color tags of `template`."""
    frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(rgb), "rgb24")
    frame.pts, frame.time_base, frame.duration = template.pts, template.time_base, template.duration
    tags = {name: getattr(template, name) for name in COLOR_TAGS}
    if template.format.is_rgb or template.format.has_palette or template.colorspace == RGB_COLORSPACE:
        tags |= {"colorspace": BT601_COLORSPACE, "color_range": LIMITED_RANGE}
    matrix = {1: "ITU709", 9: "BT2020"}.get(tags["colorspace"], "ITU601")
    frame = reformat_frame(frame, pixel_format, dst_colorspace=matrix, dst_color_range=tags["color_range"])
    for name, value in tags.items():
        setattr(frame, name, value)
    return frame
