"""Decoding JPEG. When the data ends at an early end marker, libjpeg fills in the rest and reports success."""

import io
import re

import cv2
import numpy as np
from PIL import Image

START_OF_SCAN, END_OF_IMAGE = b"\xff\xda", b"\xff\xd9"
FILL_VALUE = 128  # of a block for which there was no data
# Arbitrary entropy-coded data before each of the eight restart markers, twice, so that a decoder can resynchronize.
PADDING = b"".join(bytes([*range(1, 255), 0xFF, 0xD0 + index % 8]) for index in range(16))
TAIL_BYTES = 64
DECODE_FLAGS = cv2.IMREAD_COLOR_RGB | cv2.IMREAD_IGNORE_ORIENTATION


def decode_jpeg(content: bytes, is_progressive: bool) -> np.ndarray | None:
    """The stored RGB pixels, or None if the file is damaged or lacks some of its data."""
    if (image := cv2.imdecode(np.frombuffer(content, np.uint8), DECODE_FLAGS)) is None:
        return None
    is_suspect = not _has_final_scans(content) if is_progressive else (image[-1, -1] == FILL_VALUE).all()
    if not is_suspect:
        return image
    data = content[: content.find(END_OF_IMAGE, _find_first_scan(content))]
    # A complete image ignores padding before the end marker. One that ran out of data decodes it into more blocks.
    expected = _decode_silently(data)
    if expected is None or _decode_silently(data + PADDING) != expected:
        return None
    # An encoder may omit the final scans, but it leaves no unused data: that is what remains of lost scans.
    return None if is_progressive and _decode_silently(data[:-TAIL_BYTES]) == expected else image


def _decode_silently(data: bytes) -> bytes | None:
    """The pixels of `data` with an end marker. OpenCV would print libjpeg's warning about the modified data."""
    try:
        return Image.open(io.BytesIO(data + END_OF_IMAGE), formats=["JPEG"]).tobytes()
    except OSError:
        return None


def _find_first_scan(content: bytes) -> int:
    """The offset of the first scan's marker. The segments before it may hold a thumbnail, with markers of its own."""
    offset = 2
    while 0 <= (offset := content.find(b"\xff", offset)) < len(content) - 4:
        if content.startswith(START_OF_SCAN, offset):
            break
        offset += 1 if content[offset + 1] in (0, 0xFF) else 2 + int.from_bytes(content[offset + 2 : offset + 4])
    return offset


def _has_final_scans(content: bytes) -> bool:
    """Whether, in a progressive file, each component has a scan that reaches the last bit of coefficient 63."""
    start = _find_first_scan(content)
    scans = content[start : content.find(END_OF_IMAGE, start)]
    components, finished_components = set[int](), set[int]()
    for match in re.finditer(rb"\xff\xda\x00(.)", scans, re.DOTALL):
        header = scans[match.end() : match.end() + match[1][0] - 2]
        components.update(component_ids := header[1:-3:2])
        if component_ids and header[-2] == 63 and header[-1] & 0xF == 0:
            finished_components.update(component_ids)
    return components == finished_components
