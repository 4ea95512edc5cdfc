"""The sizes at which a network runs on an image, and the tiles of a large image."""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

from facetrain.core.errors import FacetrainError

MAX_INPUT_PIXELS = 64_000_000  # in one pass; feature maps take about 100 bytes for each
TILE_SIZE = 2048


class InputSize(NamedTuple):
    """A parsed `size`: "auto", "native", a length for the long side, or a factor such as "3x"."""

    text: str
    long_side: int | None = None
    factor: float = 1.0

    @classmethod
    def parse(cls, size: str | int) -> "InputSize":
        text = str(size).strip().lower()
        if text in ("auto", "native"):
            return cls(text)
        if re.fullmatch(r"[1-9]\d{0,5}", text):
            return cls(text, long_side=int(text))
        if re.fullmatch(r"\d{0,3}\.?\d+x", text) and float(text[:-1]) > 0:
            return cls(text, factor=float(text[:-1]))
        raise FacetrainError(
            f"{size!r} is not a size; use auto, native, a long side such as 640, or a factor such as 3x"
        )

    def compute_scale(self, height: int, width: int) -> float:
        return self.long_side / max(height, width) if self.long_side else self.factor


class TileSpan(NamedTuple):
    """A tile's extent on one axis. It reports the boxes whose center, in its own pixels, is in [low, high)."""

    pixels: slice
    low: float
    high: float


def split_into_tiles(length: int, tile_size: int, margin: int) -> Iterator[TileSpan]:
    """Cover [0, length) with tiles that overlap their neighbors by `2 * margin` pixels."""
    if length <= tile_size:
        yield TileSpan(slice(0, length), -math.inf, math.inf)
        return
    step = tile_size - 2 * margin
    starts = range(0, length - 2 * margin, step)
    for start in starts:
        low, high = (margin if start else -math.inf), (margin + step if start != starts[-1] else math.inf)
        yield TileSpan(slice(start, start + tile_size), low, high)
