"""LabelMe: a JSON file for each image, as labelme, AnyLabeling and X-AnyLabeling write it."""

import math
from typing import Any

from facetrain.core.parsing import read_json
from facetrain.datasets.formats.base import PerImageDataset
from facetrain.datasets.formats.records import Record, parse_size
from facetrain.datasets.formats.shapes import (
    IGNORE_FLAGS,
    SHAPE_ERRORS,
    Shape,
    add_shapes,
    bound_ellipse,
    bound_points,
    parse_points,
)


class LabelMe(PerImageDataset):
    """Any shape with an area stands for its bounding box. The image is read from its file, not from `imageData`."""

    format, suffix = "labelme", ".json"
    signatures = ((".json", rb'"shapes"\s*:\s*\[|"imageData"\s*:'),)
    location_format = "{source}: shapes[{line}]"

    def read_record(self, name: str, images: list[str]) -> Record | None:
        content = read_json(self.file_index.prefetch_path(name))
        if not (isinstance(content, dict) and isinstance(content.get("shapes"), list)):
            return None
        if not (image := self.select_paired_image(images, name, str(content.get("imagePath")))):
            return None
        record = Record(image, name, parse_size(content.get("imageWidth"), content.get("imageHeight")))
        shapes: list[Shape] = []
        try:
            for index, entry in enumerate(content["shapes"]):
                shapes.append(_parse_shape(entry, index))
        except SHAPE_ERRORS:
            self.reject_object(record, len(shapes), "expected a label, and points of two numbers each")
        else:
            add_shapes(self, record, shapes)
        return record


def _parse_shape(entry: dict[str, Any], index: int) -> Shape:
    label, shape_type, group = str(entry["label"]), entry.get("shape_type") or "polygon", entry.get("group_id")
    group = None if group is None else str(group)
    if shape_type in ("point", "points", "line", "linestrip"):
        return Shape(label, index, group, points=parse_points(entry["points"]), is_line=shape_type.startswith("line"))
    if shape_type == "rectangle" and len(entry["points"]) == 2:  # any two opposite corners
        (x1, y1), (x2, y2) = entry["points"]
        x1, y1, x2, y2 = float(x1), float(y1), float(x2), float(y2)
        box = (x2 if x2 < x1 else x1, y2 if y2 < y1 else y1, x1 if x2 < x1 else x2, y1 if y2 < y1 else y2)
    elif shape_type == "circle":  # the center, and a point on the circle
        center, point = parse_points(entry["points"])
        box = bound_ellipse(center[0], center[1], radius := math.dist(center, point), radius)
    else:
        box = bound_points(parse_points(entry["points"]))
    flags = entry.get("flags")
    ignore = bool(entry.get("difficult") or (flags and any(flags[key] for key in flags if key.lower() in IGNORE_FLAGS)))
    polygon = parse_points(entry["points"]) if shape_type == "polygon" else []
    return Shape(label, index, group, box, polygon, ignore, shape_type != "rectangle")
