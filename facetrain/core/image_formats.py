"""Identifying an image file and reading its header. Pillow and its HEIF plugin define which formats exist."""

import re
import warnings
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import BinaryIO

from PIL import ExifTags, Image, ImageFile, UnidentifiedImageError

from facetrain.core.errors import FacetrainError
from facetrain.core.listing import get_suffix

MAX_PIXELS = 178_956_970  # where Pillow, which reads the headers, refuses
# Pillow only identifies MPEG, and it renders EPS by running the file in Ghostscript.
IDENTIFIED_ONLY_FORMATS = {"MPEG", "EPS"}
PNG_METADATA_CHUNKS = {b"eXIf", b"iTXt", b"tEXt", b"zTXt"}  # each can hold an orientation
PNG_COLOR_CHUNKS = {b"cICP", b"cHRM", b"gAMA", b"sRGB"}
HEIF_SIGNATURE = re.compile(rb"....ftyp(hei|hev|mif|msf)", re.DOTALL)
SRGB_PRIMARIES, HDR_TRANSFERS = {1, 2}, {16, 18}  # code points of ITU-T H.273: BT.709, unspecified; PQ, HLG

# Pillow warns from 89 megapixels and refuses from 179. The refusal is our limit; cameras do reach the warning.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


class UnsupportedFormatError(FacetrainError):
    """No installed decoder handles the file at `path`."""

    def __init__(
        self,
        path: object,
        reason: str = "no decoder handles its format",
        remedy: str = "convert it to JPEG, PNG or MP4",
    ) -> None:
        super().__init__(path, reason, remedy)

    def __str__(self) -> str:
        return "{} is unsupported: {}; {}".format(*self.args)


@cache
def _load_decodable_formats() -> list[str]:
    """Import every plugin. JPEG and PNG do without it, which keeps startup fast."""
    Image.init()
    if find_spec("pillow_heif"):  # an extra of facetrain-inference
        import pillow_heif

        pillow_heif.register_heif_opener(thumbnails=False)
    stubs = ImageFile.StubImageFile.__subclasses__()
    return [name for name in Image.ID if name not in IDENTIFIED_ONLY_FORMATS and Image.OPEN[name][0] not in stubs]


@cache
def get_image_suffixes() -> frozenset[str]:
    """The lowercase suffixes of the formats that can be decoded."""
    formats = {*_load_decodable_formats(), "MPO"}  # the JPEG plugin opens MPO
    return frozenset(name for name, image_format in Image.registered_extensions().items() if image_format in formats)


def get_suffix_format(name: str) -> str | None:
    """Pillow's name of the decodable format that the suffix of the file name `name` stands for."""
    Image.preinit()
    extension = get_suffix(name)
    if Image.EXTENSION.get(extension) in ("JPEG", "PNG") or extension in get_image_suffixes():
        return Image.EXTENSION[extension]
    return None


def has_image_signature(prefix: bytes) -> bool:
    """Whether `prefix`, the start of a file, is the signature of a decodable format."""
    checks = [accept for name in _load_decodable_formats() if (accept := Image.OPEN[name][1])]
    return len(prefix) >= 16 and (bool(HEIF_SIGNATURE.match(prefix)) or any(accept(prefix[:16]) for accept in checks))


def open_header(file: BinaryIO, path: Path) -> ImageFile.ImageFile:
    """Identify `file` by its content, without decoding it. `path` is for messages."""
    try:
        with suppress(UnidentifiedImageError):
            return Image.open(file, formats=("JPEG", "PNG"))
        header = Image.open(file, formats=_load_decodable_formats())
    except Image.DecompressionBombError as error:
        raise FacetrainError(f"{path} is over the limit of {MAX_PIXELS / 1e6:.0f} megapixels; scale it down") from error
    except (OSError, ValueError, EOFError, RuntimeError) as error:
        file.seek(0)
        if HEIF_SIGNATURE.match(file.read(16)) and "HEIF" not in Image.OPEN:
            raise UnsupportedFormatError(path, "HEIC needs a plugin", "run: pip install pillow-heif") from error
        if get_suffix_format(path.name) is None:
            raise UnsupportedFormatError(path) from error
        raise FacetrainError(f"{path} is empty, damaged or not an image; replace it") from error
    if header.format == "TIFF" and _is_camera_raw(header, file):
        raise UnsupportedFormatError(path, "it is a camera raw file")
    return header


def is_reduced_page(header: Image.Image) -> bool:
    """Whether the current page of a TIFF file is marked as a preview of another image."""
    return bool(header.getexif().get(ExifTags.Base.NewSubfileType, 0) & 1)


def _is_camera_raw(header: Image.Image, file: BinaryIO) -> bool:
    """DNG, NEF, ARW and CR2 are TIFF files in which Pillow would decode only the preview."""
    file.seek(8)
    return file.read(3) == b"CR\x02" or ExifTags.Base.DNGVersion in header.getexif() or is_reduced_page(header)


def read_orientation(header: Image.Image, file: BinaryIO) -> int:
    """The EXIF orientation, or else that in XMP, that remains to be applied to `header`'s pixels and size."""
    if header.format == "TIFF":  # the decoder applies it
        return 1
    # The PNG plugin's `getexif` decodes the pixels to reach the chunks after them.
    skips_decoding = header.format == "PNG" and not _has_trailing_metadata(file)
    try:
        exif = Image.Image.getexif(header) if skips_decoding else header.getexif()
    except (OSError, SyntaxError, ValueError):  # viewers ignore damaged metadata
        return 1
    orientation = exif.get(ExifTags.Base.Orientation, 1)
    return int(orientation) if orientation in range(1, 9) else 1


def read_color_tags(header: Image.Image, file: BinaryIO) -> dict[bytes, bytes]:
    """The color space of a file, where it is not given as an ICC profile, as PNG chunks by their type."""
    if header.format == "PNG":
        return {kind: file.read(size) for kind, size in _iterate_png_chunks(file) if kind in PNG_COLOR_CHUNKS}
    if header.format in ("HEIF", "AVIF") and not header.info.get("icc_profile"):
        file.seek(0)
        match = re.search(rb"colrnclx\0(.)\0(.)", file.read(1 << 16), re.DOTALL)
        if match and (match[1][0] not in SRGB_PRIMARIES or match[2][0] in HDR_TRANSFERS):
            return {b"cICP": match[1] + match[2] + b"\0\1"}  # RGB, full range
    return {}


def _has_trailing_metadata(png_file: BinaryIO) -> bool:
    kinds = [kind for kind, _ in _iterate_png_chunks(png_file)]
    return b"IDAT" in kinds and not PNG_METADATA_CHUNKS.isdisjoint(kinds[kinds.index(b"IDAT") :])


def _iterate_png_chunks(file: BinaryIO) -> Iterator[tuple[bytes, int]]:
    """Each chunk's type and size, with `file` positioned at its data."""
    offset = file.seek(8)
    while len(chunk_header := file.read(8)) == 8 and chunk_header[4:] != b"IEND":
        yield chunk_header[4:], (size := int.from_bytes(chunk_header[:4]))
        offset = file.seek(offset + size + 12)
