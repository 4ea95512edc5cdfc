"""CVAT's XML "for images" and "for video": boxes, with five points or a five-point skeleton in each."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator

import numpy as np

from facetrain.core.parsing import Element, iterate_xml_children
from facetrain.datasets.file_index import get_stem
from facetrain.datasets.formats.base import DirectoryDataset
from facetrain.datasets.formats.records import Record, parse_size
from facetrain.datasets.formats.shapes import (
    IGNORE_FLAGS,
    SHAPE_ERRORS,
    Box,
    Point,
    Shape,
    add_shapes,
    bound_ellipse,
    bound_points,
    bound_rotated_box,
    parse_points,
)

AREA_TAGS = ("box", "polygon", "ellipse", "mask", "cuboid")
POINT_TAGS = ("points", "skeleton", "polyline")
CUBOID_CORNERS = tuple(f"{corner}{face}" for face in "12" for corner in ("tl", "bl", "tr", "br"))

ParsedShape = Shape | tuple[int, str]  # or the line and the tag of a malformed element


class Cvat(DirectoryDataset):
    """A rotated box, a polygon, an ellipse, a mask or a cuboid stands for its axis-aligned bounding box."""

    format = "cvat"
    signatures = ((".xml", rb"<annotations[\s>]"),)

    def read_records(self) -> Iterator[Record]:
        for name, images in self.file_index.pair_with_images(self.file_index.list_by_suffix(".xml")):
            if not images:  # an XML file with the stem of an image is VOC's
                yield from self._read_file(name)

    def _read_file(self, name: str) -> Iterator[Record]:
        frames = defaultdict[str, list[ParsedShape]](list)
        for element in iterate_xml_children(self.root / name, "annotations", ("image", "track")):
            if element.tag == "track":
                for child in element:
                    if child.get("outside") != "1":
                        frames[f"frame_{child.get('frame', ''):0>6}"] += _parse_shapes([child], element.get("label"))
                continue
            stated_name, subset = element.get("name", ""), element.get("subset")
            images = self.file_index.find_images(f"{subset}/{stated_name}" if subset else stated_name, name)
            if image := self.require_one_image(images, name, stated_name):
                size = parse_size(element.get("width"), element.get("height"))
                yield self._fill_record(Record(image, name, size, subset or get_stem(name)), _parse_shapes(element))
        if frames:  # a frame without shapes has no element
            directory = name.rpartition("/")[0]
            stems = (get_stem(image).lower() for image in self.file_index.images if image.startswith(directory))
            for frame in sorted({*frames, *(stem for stem in stems if stem.startswith("frame_"))}):
                if image := self.find_image(frame, name):
                    yield self._fill_record(Record(image, name, None, get_stem(name)), frames[frame])

    def _fill_record(self, record: Record, parsed_shapes: list[ParsedShape]) -> Record:
        if len(shapes := [shape for shape in parsed_shapes if isinstance(shape, Shape)]) == len(parsed_shapes):
            add_shapes(self, record, shapes)
        else:
            line, tag = next(shape for shape in parsed_shapes if isinstance(shape, tuple))
            self.reject_object(record, line, f"<{tag}> has a missing or invalid coordinate")
        return record


def _parse_shapes(elements: Iterable[Element], track_label: str | None = None) -> list[ParsedShape]:
    shapes: list[ParsedShape] = []
    for element in elements:
        tag, attributes = element.tag, dict(element.items())
        label, line, group = track_label or attributes.get("label", ""), element.sourceline, attributes.get("group_id")
        group = None if group in ("0", "") else group
        try:
            if tag in AREA_TAGS:
                ignore = len(element) > 0 and _is_ignored(element)
                points = _parse_point_list(attributes["points"]) if tag == "polygon" else []
                box = bound_points(points) if points else _parse_box(tag, attributes)
                shapes.append(Shape(label, line, group, box, points, ignore, tag != "box"))
            elif tag in POINT_TAGS:
                shapes.append(Shape(label, line, group, points=_parse_keypoints(element), is_line=tag == "polyline"))
        except SHAPE_ERRORS:
            shapes.append((line, tag))
    return shapes


def _is_ignored(element: Element) -> bool:
    flags = (attribute for attribute in element if attribute.get("name", "").lower() in IGNORE_FLAGS)
    return any((flag.text or "").strip().lower() in ("1", "true") for flag in flags)


def _parse_box(tag: str, values: dict[str, str]) -> Box:
    degrees = float(values.get("rotation", 0))
    if tag == "box":
        x1, y1, x2, y2 = box = float(values["xtl"]), float(values["ytl"]), float(values["xbr"]), float(values["ybr"])
        return bound_rotated_box(box, degrees, ((x1 + x2) / 2, (y1 + y2) / 2)) if degrees else box
    if tag == "ellipse":
        return bound_ellipse(
            float(values["cx"]), float(values["cy"]), float(values["rx"]), float(values["ry"]), degrees
        )
    if tag == "cuboid":
        return bound_points(parse_points((values[f"x{corner}"], values[f"y{corner}"]) for corner in CUBOID_CORNERS))
    return _bound_mask(values)


def _bound_mask(values: dict[str, str]) -> Box:
    """Bound the set pixels. `rle` alternates runs of 0 and 1, row by row, in the rectangle at `left`, `top`."""
    left, top, width = (int(float(values[key])) for key in ("left", "top", "width"))
    runs = np.array([int(float(run)) for run in values["rle"].split(",")], np.int64)
    ends, lengths = np.cumsum(runs)[1::2], runs[1::2]
    if width < 1 or (runs < 0).any() or not lengths.any():
        raise ValueError("the mask has no pixels")
    first_rows, first_columns = np.divmod((ends - lengths)[lengths > 0], width)
    last_rows, last_columns = np.divmod(ends[lengths > 0] - 1, width)
    x1, x2 = (0, width) if (first_rows != last_rows).any() else (first_columns.min(), last_columns.max() + 1)
    return left + int(x1), top + int(first_rows[0]), left + int(x2), top + int(last_rows[-1]) + 1


def _parse_keypoints(element: Element) -> list[Point]:
    """A skeleton's point that is marked as outside is NaN."""
    if element.tag != "skeleton":
        return _parse_point_list(element.attrib["points"])
    return [
        (math.nan, math.nan) if child.get("outside") == "1" else point
        for child in element.iterchildren("points")
        for point in _parse_keypoints(child)
    ]


def _parse_point_list(text: str) -> list[Point]:
    return parse_points(pair.split(",") for pair in text.split(";"))
