"""Inferring the meaning of the columns of a CSV file of boxes."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from facetrain.core.image_io import IMAGE_SUFFIXES
from facetrain.core.listing import get_suffix

Encoding = Literal["xyxy", "xywh", "center", "via"]

# Column names in lowercase without punctuation, in order of priority.
IMAGE_COLUMNS = (
    *(f"{noun}{suffix}" for suffix in ("path", "name", "filename", "file", "") for noun in ("file", "image", "img")),
    *("path", "imageid", "imgid", "fname", "frame", "name", "id"),
)
CLASS_COLUMNS = ("classname", "labelname", "categoryname", "class", "label", "category", "name", "type", "classid")
SPLIT_COLUMNS = ("split", "subset", "set")
SIZE_COLUMNS = (("imagewidth", "imageheight"), ("imgwidth", "imgheight"), ("imgw", "imgh"), ("width", "height"))
TOP_LEFT_COLUMNS = (("xmin", "ymin"), ("x", "y"), ("left", "top"), ("x0", "y0"), ("x1", "y1"))
CENTER_COLUMNS = (("xcenter", "ycenter"), ("centerx", "centery"), ("cx", "cy"), ("xc", "yc"))
EXTENT_COLUMNS = (("w", "h"), ("width", "height"))
CORNER_COLUMNS = (
    ("xmin", "ymin", "xmax", "ymax"),
    ("x0", "y0", "x1", "y1"),
    ("x1", "y1", "x2", "y2"),
    ("left", "top", "right", "bottom"),
    ("xtl", "ytl", "xbr", "ybr"),
)
BOX_PREFIXES = ("bbox", "box", "face", "")
BOX_COLUMNS: dict[tuple[str, ...], Encoding] = {
    **dict.fromkeys(CORNER_COLUMNS, "xyxy"),
    **{(*point, *extent): "xywh" for point in TOP_LEFT_COLUMNS for extent in EXTENT_COLUMNS},
    **{(*point, *extent): "center" for point in CENTER_COLUMNS for extent in EXTENT_COLUMNS},
    ("regionshapeattributes", "regionattributes"): "via",
}
# The headers that makesense and Keras RetinaNet omit, by the column count and the index of the image column.
IMPLIED_HEADERS = {
    (8, 5): ("label", "x", "y", "w", "h", "image", "width", "height"),
    (6, 0): ("image", "x1", "y1", "x2", "y2", "label"),
}
MAX_NORMALIZED_VALUE = 1.5


@dataclass(frozen=True)
class ColumnLayout:
    """Column indices, and how to read the box columns.

    Attributes:
        is_normalized: The coordinates are fractions of the image size.
        is_reordered: The box columns are read in their order in the file, and not by their names.
    """

    image: int
    box: tuple[int, ...]
    encoding: Encoding
    label: int | None
    split: int | None
    size: tuple[int, ...] | None
    has_header: bool
    is_normalized: bool = False
    is_reordered: bool = False


def normalize_column_name(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


def parse_decimal(cell: str) -> float:
    """Accept the decimal comma that spreadsheets write in many locales."""
    return float(cell.replace(",", "."))


def infer_layout(rows: Sequence[Sequence[str]]) -> ColumnLayout | None:
    """Return the layout of a file that starts with `rows`; None if it has no image column or no box columns."""
    image_index = next((index for index, cell in enumerate(rows[0]) if get_suffix(cell.strip()) in IMAGE_SUFFIXES), -1)
    implied_header = IMPLIED_HEADERS.get((len(rows[0]), image_index))
    unused = {name: index for index, name in enumerate(implied_header or map(normalize_column_name, rows[0]))}

    def take_columns(candidates: Sequence[tuple[str, ...]]) -> tuple[int, ...] | None:
        names = next((names for names in candidates if all(name in unused for name in names)), None)
        return None if names is None else tuple(map(unused.pop, names))

    def take_column(names: Sequence[str]) -> int | None:
        return indices[0] if (indices := take_columns([(name,) for name in names])) else None

    encodings = {
        tuple(prefix + name for name in names): encoding
        for prefix in BOX_PREFIXES
        for names, encoding in BOX_COLUMNS.items()
    }
    encoding = next((encoding for names, encoding in encodings.items() if unused.keys() >= set(names)), None)
    box, image = take_columns(list(encodings)), take_column(IMAGE_COLUMNS)
    if encoding is None or box is None or image is None:
        return None
    label, split, size = take_column(CLASS_COLUMNS), take_column(SPLIT_COLUMNS), take_columns(SIZE_COLUMNS)
    layout = ColumnLayout(image, box, encoding, label, split, size, has_header=implied_header is None)
    return layout if encoding == "via" else _infer_units_and_order(layout, rows[layout.has_header :])


def _infer_units_and_order(layout: ColumnLayout, rows: Sequence[Sequence[str]]) -> ColumnLayout:
    values = []
    for cells in rows:
        try:
            values.append([parse_decimal(cells[index]) for index in layout.box])
        except (ValueError, IndexError):
            continue
    if not values:
        return layout
    boxes = np.array(values)
    layout = replace(layout, is_normalized=bool(np.mean(boxes > MAX_NORMALIZED_VALUE) < 0.01))
    # A header x1, x2, y1, y2 may stand over the values x1, y1, x2, y2, which makes many boxes inverted by name.
    by_name, by_position = (np.mean((b[:, 2:] > b[:, :2]).all(axis=1)) for b in (boxes, boxes[:, [0, 2, 1, 3]]))
    is_x_first = layout.box[0] < layout.box[2] < layout.box[1] < layout.box[3]
    if layout.encoding == "xyxy" and is_x_first and len(boxes) >= 20 and by_name < 0.9 and by_position > 0.99:
        return replace(layout, box=tuple(sorted(layout.box)), is_reordered=True)
    return layout
