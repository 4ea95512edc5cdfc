"""Deciding whether a file is an image or a video, by asking the decoders."""

import mimetypes
from functools import cache
from pathlib import Path
from typing import Literal

from facetrain.core.image_formats import get_suffix_format, has_image_signature
from facetrain.core.listing import get_suffix

FileKind = Literal["image", "video", "unsupported", "other"]

PREFIX_BYTES = 4096
CONTROL_BYTES = set(range(32)) - set(b"\t\n\f\r\x1a\x1b")  # which text does not contain
UTF16_MARKS = (b"\xff\xfe", b"\xfe\xff")


def classify_file(path: Path) -> FileKind:
    """`other` is known to be neither an image nor a video: text, audio, or a registered type such as ZIP.

    Binary data of an unknown type is `unsupported`, as it may be an image, such as a camera's raw file.
    """
    if get_suffix_format(path.name):
        return "image"
    media_type = _load_media_types().get(get_suffix(path.name), "").partition("/")[0]
    if media_type == "video":
        return "video"
    if path.exists() and not path.is_file():  # a pipe or a device
        return "other"
    try:
        with path.open("rb") as file:
            prefix = file.read(PREFIX_BYTES)
    except OSError:
        return "image"  # reading it reports the cause
    is_text = prefix.startswith(UTF16_MARKS) or CONTROL_BYTES.isdisjoint(prefix)
    if not is_text:
        if has_image_signature(prefix):
            return "image"
        from facetrain.media.containers import probe_stream_type  # PyAV is slow to import

        if stream_type := probe_stream_type(path):
            return "video" if stream_type == "video" else "other"
    if media_type:
        return "unsupported" if media_type == "image" else "other"
    return "other" if is_text and (prefix or not path.suffix) else "unsupported"


@cache
def _load_media_types() -> dict[str, str]:
    """Python's own table, without the system's, so that every machine gives the same result."""
    return mimetypes.MimeTypes().types_map[True]
