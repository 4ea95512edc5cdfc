"""Writing a changed copy of an image file: its frames, alpha, colors and timing, and none of its other metadata."""

import io
import struct
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image, PngImagePlugin

from facetrain.core.errors import FacetrainError, get_first_line
from facetrain.core.file_io import write_file
from facetrain.core.image_formats import get_suffix_format
from facetrain.core.image_io import encode_image
from facetrain.core.image_reader import ImageFrame

# The formats that a copy keeps, with their encoder settings.
ENCODER_OPTIONS: dict[str | None, dict[str, Any]] = {
    "JPEG": {"quality": 95},
    "PNG": {"compress_level": 1},
    "WEBP": {"lossless": True, "method": 0, "quality": 0},
    "TIFF": {"compression": "tiff_lzw", "tiffinfo": {ExifTags.Base.Predictor: 2}},
    "AVIF": {"quality": 90, "speed": 8},
    "GIF": {},
    "BMP": {},
    "PPM": {},
}
OPAQUE_STILL_FORMATS = {"JPEG", "BMP", "PPM"}
FORMATS_WITHOUT_PROFILE = {"GIF", "BMP", "PPM"}


def can_keep_format(name: str) -> bool:
    """Whether a color copy can be written under the file name `name`."""
    image_format = get_suffix_format(name)
    return name.lower().endswith(".ppm") if image_format == "PPM" else image_format in ENCODER_OPTIONS


def _encode_jpeg(rgb: np.ndarray, dpi: tuple[float, float] | None) -> bytes:
    """With OpenCV, which unlike Pillow releases the GIL. The resolution is bytes 13 to 17, in the JFIF segment."""
    content = encode_image(rgb, ".jpg")
    return (
        content[:13] + struct.pack(">BHH", 1, *(round(float(value)) for value in dpi)) + content[18:]
        if dpi
        else content
    )


class ImageWriter:
    """Collects the frames of one file, which `save` writes.

    Args:
        frame_count: The number of frames that will be added.
        color_tags: See `read_color_tags`.

    Attributes:
        losses: What the source has and the copy cannot hold, as phrases for the user.
    """

    def __init__(self, path: Path, frame_count: int = 1, color_tags: dict[bytes, bytes] | None = None) -> None:
        self.path, self.format, self.losses = path, get_suffix_format(path.name), set[str]()
        if frame_count > 1 and self.format in OPAQUE_STILL_FORMATS:  # such as an animated WebP named .jpg
            self.format = "PNG"
        self.options = ENCODER_OPTIONS[self.format] | {"pnginfo": PngImagePlugin.PngInfo()}
        for chunk_type, content in (color_tags or {}).items():
            self.options["pnginfo"].add(chunk_type, content)
        if color_tags and self.format != "PNG":
            self.losses.add("color tags")
        self.buffer = io.BytesIO()
        # Pages are encoded as they come. Pillow takes an animation's frames only all at once.
        self.page_writer = None
        if self.format == "TIFF":
            from PIL.TiffImagePlugin import AppendingTiffWriter  # slow to import

            self.page_writer = AppendingTiffWriter(self.buffer)
        self.images: list[Image.Image] = []
        self.infos: list[dict[Any, Any]] = []

    def add_frame(self, frame: ImageFrame) -> None:
        if frame.has_reduced_depth:
            self.losses.add("bit depth above 8")
        if frame.alpha is not None and self.format in OPAQUE_STILL_FORMATS:
            self.losses.add("transparency")
            frame = replace(frame, rgb=frame.flatten(), alpha=None)
        info = {key: frame.info[key] for key in ("icc_profile", "dpi") if frame.info.get(key)}
        # A gray or CMYK profile does not describe the RGB samples.
        if "icc_profile" in info and (self.format in FORMATS_WITHOUT_PROFILE or info["icc_profile"][16:20] != b"RGB "):
            self.losses.add("ICC profile")
            del info["icc_profile"]
        if not all(1 < value <= 0xFFFF for value in info.get("dpi", ())):
            del info["dpi"]
        if self.format == "JPEG" and "icc_profile" not in info:
            self.buffer.write(_encode_jpeg(frame.rgb, info.get("dpi")))
            return
        image = Image.fromarray(frame.rgb if frame.alpha is None else np.dstack([frame.rgb, frame.alpha]))
        if self.page_writer:
            self._encode(image, self.page_writer, info)
            self.page_writer.newFrame()
            return
        self.options = info | self.options
        self.images.append(image)
        self.infos.append(frame.info)

    def save(self) -> None:
        if self.page_writer:
            self.page_writer.close()
        elif self.images:
            self._encode(self.images[0], self.buffer, self._get_animation_options() if self.images[1:] else {})
        write_file(self.path, self.buffer.getvalue())

    def _get_animation_options(self) -> dict[str, Any]:
        options = {key: self.infos[0][key] for key in ("loop", "default_image") if key in self.infos[0]}
        animated_infos = self.infos[1:] if options.get("default_image") else self.infos  # APNG's is not played
        options["duration"] = [info.get("duration", 0) for info in animated_infos]
        if self.format == "GIF":
            options["disposal"] = 2  # every frame is complete, so the previous one must not show through
        return options | {"save_all": True, "append_images": self.images[1:]}

    def _encode(self, image: Image.Image, file: Any, options: dict[str, Any]) -> None:
        try:
            image.save(file, self.format, **self.options | options)
        except (OSError, ValueError, RuntimeError) as error:
            message = f"cannot encode {self.path} as {self.format} ({get_first_line(error)}); convert its source to PNG"
            raise FacetrainError(message) from error
