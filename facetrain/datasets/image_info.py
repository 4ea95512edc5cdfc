"""Reading the size, orientation and integrity of an image file without decoding it."""

import io
import re
import struct
import zlib
from pathlib import Path

from PIL import ExifTags

from facetrain.core.errors import FacetrainError
from facetrain.core.image_formats import MAX_PIXELS, read_orientation
from facetrain.core.image_io import TRANSPOSED_ORIENTATIONS, read_image_size
from facetrain.core.image_reader import open_image
from facetrain.core.sample import ImageInfo, Sample

BLOCK_BYTES = 4096
JPEG_START, JPEG_END, PNG_END = b"\xff\xd8", b"\xff\xd9", b"IEND\xaeB`\x82"
APP1, START_OF_SCAN, START_OF_FRAME = 0xFFE1, 0xFFDA, {0xFFC0, 0xFFC1, 0xFFC2}
TABLE_AND_METADATA_MARKERS = {0xFFC4, 0xFFDB, 0xFFDD, 0xFFFE, *range(0xFFE0, 0xFFF0)}
# An orientation other than 1 in big-endian EXIF, in little-endian EXIF, and in XMP. A false match costs only time.
ROTATION_PATTERNS = (
    re.compile(rb"\x01\x12\0(?!\x03\0\0\0\x01\0\x01)"),
    re.compile(rb"\x12\x01(?!\x03\0\x01\0\0\0\x01\0).\0"),
    re.compile(rb'Orientation(?!="1")'),
)


def get_image_info(sample: Sample) -> ImageInfo:
    return sample.image_info or read_image_info(sample.path)


def read_image_info(path: str | Path) -> ImageInfo:
    """A file is decoded to verify it, unless it is a JPEG or PNG that has its end marker."""
    try:
        with io.FileIO(path) as file:
            byte_count = file.seek(0, io.SEEK_END)
            file.seek(max(0, byte_count - BLOCK_BYTES))
            tail = file.read(BLOCK_BYTES)
            size = _scan_upright_jpeg(file) if tail.endswith(JPEG_END) else None
    except OSError as error:
        return ImageInfo(0, 0, 1, 0, 0, f"cannot read {path}: {error.strerror}; check the path")
    try:
        width, height, orientation = (*size, 1) if size else _read_header(Path(path), tail)
    except FacetrainError as error:
        return ImageInfo(0, 0, 1, byte_count, zlib.crc32(tail), str(error))
    return ImageInfo(width, height, orientation, byte_count, zlib.crc32(tail))


def swap_if_transposed(size: tuple[int, int], orientation: int) -> tuple[int, int]:
    """Convert between the stored and the displayed size."""
    return size[::-1] if orientation in TRANSPOSED_ORIENTATIONS else size


def _read_header(path: Path, tail: bytes) -> tuple[int, int, int]:
    with open_image(path) as reader:
        header = reader.header
        orientation = read_orientation(header, reader.file)
        if header.format in ("JPEG", "MPO", "PNG") and tail.endswith(PNG_END if header.format == "PNG" else JPEG_END):
            return *swap_if_transposed(header.size, orientation), orientation
        if header.format == "TIFF":  # `read_orientation` omits what the decoder applies
            orientation = int(header.getexif().get(ExifTags.Base.Orientation, 1))
    return *read_image_size(path), orientation


def _scan_upright_jpeg(file: io.FileIO) -> tuple[int, int] | None:
    """Return the size of an 8-bit JPEG without rotation, several times faster than Pillow; None for any other file."""
    file.seek(0)
    head, offset, size = file.read(BLOCK_BYTES), len(JPEG_START), None
    if not head.startswith(JPEG_START):
        return None
    try:
        while True:
            marker, length = struct.unpack_from(">HH", head, offset)
            start, offset = offset + 4, offset + 2 + length
            if marker == START_OF_SCAN:
                return size
            if offset + 4 > len(head):
                head += file.read(offset + max(BLOCK_BYTES, len(head)) - len(head))
            if marker in START_OF_FRAME:
                precision, height, width, channel_count = struct.unpack_from(">BHHB", head, start)
                is_plain = precision == 8 and channel_count in (1, 3) and 0 < width * height <= MAX_PIXELS
                size = (width, height) if is_plain else None
            elif marker not in TABLE_AND_METADATA_MARKERS or (
                marker == APP1 and any(pattern.search(head, start, offset) for pattern in ROTATION_PATTERNS)
            ):
                return None
    except struct.error:
        return None
