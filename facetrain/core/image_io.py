"""Images become RGB uint8 `[H, W, 3]` arrays, oriented as a viewer shows them, and over black if transparent."""

import io
import os
from importlib.resources import files
from pathlib import Path
from typing import BinaryIO

import cv2
import numpy as np
from PIL import Image, ImageOps

from facetrain.core.errors import FacetrainError, get_first_line
from facetrain.core.file_io import write_file
from facetrain.core.image_formats import MAX_PIXELS as MAX_PIXELS
from facetrain.core.image_formats import get_image_suffixes, read_orientation
from facetrain.core.image_reader import ImageFrame, ImageReader, convert_to_array, open_image

ImageLike = str | os.PathLike[str] | bytes | BinaryIO | Image.Image | np.ndarray

IMAGE_SUFFIXES: frozenset[str]  # see `__getattr__`
END_MARKERS = {"JPEG": b"\xff\xd9", "MPO": b"\xff\xd9", "PNG": b"IEND\xaeB`\x82"}
TRANSPOSED_ORIENTATIONS = {5, 6, 7, 8}  # the EXIF orientations that swap width and height


def __getattr__(name: str) -> frozenset[str]:
    """`IMAGE_SUFFIXES` is computed on first use, as that imports every Pillow plugin."""
    if name != "IMAGE_SUFFIXES":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return get_image_suffixes()


def convert_to_rgb(image: ImageLike) -> np.ndarray:
    """Take a path, encoded bytes, a binary file, a PIL image, or a uint8 array that is gray, RGB or RGBA."""
    if isinstance(image, str | os.PathLike):
        return read_image(Path(image))
    if isinstance(image, Image.Image):
        return _convert_from_pillow(image)
    if isinstance(image, bytes | bytearray | memoryview):
        return decode_image(image)
    if not isinstance(image, np.ndarray):
        return decode_image(_read_file_object(image))
    if image.dtype != np.uint8:
        raise FacetrainError(f"the range of a {image.dtype} image is ambiguous; pass RGB as uint8, from 0 to 255")
    if image.ndim == 2:
        image = image[..., None]
    if image.ndim != 3 or image.shape[2] not in (1, 3, 4) or not image.size:
        raise FacetrainError(f"an array of shape {image.shape} is not an image; pass [H, W, 3], or a list of those")
    return image if image.shape[2] == 3 else ImageFrame.from_array(image).flatten()


def read_image(path: Path) -> np.ndarray:
    """The primary frame of a file."""
    with open_image(path) as reader:
        return reader.read_frame().flatten()


def decode_image(content: bytes | bytearray | memoryview) -> np.ndarray:
    """The primary frame of an encoded image, decoded as a file with this `content` is."""
    return ImageReader(io.BytesIO(content), Path(f"the image of {len(content)} bytes")).read_frame().flatten()


def read_image_size(path: Path) -> tuple[int, int]:
    """Width and height. The file is decoded to detect truncation, unless it is a JPEG or PNG with its end marker."""
    with open_image(path) as reader:
        file, header = reader.file, reader.header
        end_marker = END_MARKERS.get(header.format or "", b"")
        file.seek(-len(end_marker), io.SEEK_END)
        if end_marker and file.read() == end_marker:
            return (
                (header.height, header.width)
                if read_orientation(header, file) in TRANSPOSED_ORIENTATIONS
                else header.size
            )
        height, width, _ = reader.read_frame().rgb.shape
    return width, height


def get_sample_image_path(name: str) -> Path:
    """One of the freely licensed images that scikit-image installs."""
    return Path(str(files("skimage") / "data" / name))


def encode_image(image: np.ndarray, suffix: str) -> bytes:
    """An RGB array in the format that the suffix names. Only pixels are written: no EXIF, thumbnail or location."""
    encoded, content = cv2.imencode(suffix, cv2.cvtColor(image, cv2.COLOR_RGB2BGR))
    if not encoded:
        raise FacetrainError(f"a {suffix} file cannot hold {image.shape[1]} x {image.shape[0]} pixels; use PNG")
    return content.tobytes()


def write_image(path: Path, image: np.ndarray) -> None:
    write_file(path, encode_image(image, path.suffix))


def _read_file_object(file: BinaryIO) -> bytes:
    """A seekable file is read from its start, as Pillow does, so that it can be passed to several functions."""
    if not hasattr(file, "read") or isinstance(file, io.TextIOBase):
        raise FacetrainError(
            f"a {type(file).__name__} is not an image; pass a path, encoded bytes, a file opened with 'rb', "
            "a PIL image or an RGB uint8 array"
        )
    if hasattr(file, "seekable") and file.seekable():
        file.seek(0)
    return file.read()


def _convert_from_pillow(image: Image.Image) -> np.ndarray:
    try:
        return ImageFrame.from_array(convert_to_array(ImageOps.exif_transpose(image))).flatten()
    except OSError as error:
        raise FacetrainError(f"the PIL image cannot be decoded ({get_first_line(error)}); replace it") from error
