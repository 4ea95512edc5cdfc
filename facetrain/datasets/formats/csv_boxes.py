"""A CSV file with a row for each box, as Kaggle sets, Roboflow, TensorFlow, VIA and makesense have it."""

import json
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from operator import itemgetter
from typing import Any

from facetrain.core.parsing import iterate_csv_rows
from facetrain.datasets.file_index import get_stem
from facetrain.datasets.formats.base import DirectoryDataset
from facetrain.datasets.formats.csv_columns import (
    CLASS_COLUMNS,
    ColumnLayout,
    infer_layout,
    normalize_column_name,
    parse_decimal,
)
from facetrain.datasets.formats.open_images import is_open_images_header
from facetrain.datasets.formats.records import Record, parse_size
from facetrain.datasets.formats.shapes import SHAPE_ERRORS, Shape, add_shapes, bound_ellipse, bound_points, parse_points

LAYOUT_ROW_COUNT = 1000  # from which the units and the order of the coordinates are inferred
DEFAULT_LABEL = "face"
MISSING_VALUES = ("", "nan", "na", "n/a", "null", "none")


class Csv(DirectoryDataset):
    """Every CSV or TSV file that has an image column and box columns. A row with empty box cells is background."""

    format = "csv"
    signatures = tuple(
        (suffix, pattern)
        for suffix in (".csv", ".tsv")
        for pattern in (
            rb"\A\W*[^\n]{0,999}\b(x_?min|x[01]?|bbox_x|left|x_?center|cx|region_shape_attributes)\b",
            rb"(?m)^(?=.{0,999}\.(jpe?g|png)).{0,999}([,;\t]-?\d[\d.]{0,20}){4}",
        )
    )

    def read_records(self) -> Iterator[Record]:
        skipped_files, layout_count = [], 0
        for name in self.file_index.list_by_suffix(".csv", ".tsv"):
            rows = iterate_csv_rows(self.root / name)
            first_rows = list(islice(rows, LAYOUT_ROW_COUNT))
            if not first_rows or is_open_images_header(first_rows[0][1]):
                continue
            if (layout := infer_layout([cells for _, cells in first_rows])) is None:
                skipped_files.append(f"{self.root / name} has the columns {', '.join(first_rows[0][1])[:120]}")
                continue
            layout_count += 1
            if layout.is_reordered:
                self.notes.append(f"The box columns of {name} contradict their names, and were read as x1, y1, x2, y2.")
            yield from self._parse_rows(name, layout, chain(first_rows[layout.has_header :], rows))
        if skipped_files and not layout_count:
            self.problems.append(f"{skipped_files[0]}, and needs columns such as filename, xmin, ymin, xmax, ymax")

    def _parse_rows(self, source: str, layout: ColumnLayout, rows: Iterator[tuple[int, list[str]]]) -> list[Record]:
        entries: dict[str, tuple[Record, int, int] | None] = {}  # the record and the x and y scales, by stated name
        via_shapes, get_box_cells = defaultdict[str, list[Shape]](list), itemgetter(*layout.box)
        column_count = 1 + max(layout.image, layout.label or 0, layout.split or 0, *layout.box, *layout.size or ())
        for line, cells in rows:
            if len(cells) < column_count:
                cells += [""] * (column_count - len(cells))
            if (stated_name := cells[layout.image]) not in entries:
                entries[stated_name] = self._create_entry(source, layout, cells)
            if (entry := entries[stated_name]) is None:
                continue
            (record, scale_x, scale_y), box_cells = entry, get_box_cells(cells)
            try:
                if layout.encoding == "via":
                    via_shapes[stated_name] += _parse_via_region(line, *map(json.loads, box_cells))
                elif box := _parse_box(box_cells, layout.encoding):
                    label = DEFAULT_LABEL if layout.label is None else cells[layout.label].strip()
                    record.add_box(
                        label, line, (box[0] * scale_x, box[1] * scale_y, box[2] * scale_x, box[3] * scale_y)
                    )
            except (*SHAPE_ERRORS, RecursionError):
                self.reject_object(record, line, f"expected the numbers of a box, got {', '.join(box_cells)[:60]!r}")
        for stated_name, shapes in via_shapes.items():
            if entry := entries[stated_name]:
                add_shapes(self, entry[0], shapes)
        records = [entry[0] for entry in entries.values() if entry]
        # VIA lists the images that are not labeled yet too.
        if via_shapes and (empty_images := [record.image for record in records if not record.labels]):
            self.notes.append(
                f"{len(empty_images)} images in {source} have no box and are background, such as {empty_images[0]}."
            )
        return records

    def _create_entry(self, source: str, layout: ColumnLayout, cells: list[str]) -> tuple[Record, int, int] | None:
        subset = cells[layout.split].strip() if layout.split is not None else ""
        stated_name = cells[layout.image].strip()
        if not (image := self.find_image(stated_name, source)):
            return None
        if layout.is_normalized:
            scale = self.get_label_size(image)
            return (Record(image, source, None, subset or get_stem(source)), *scale) if scale else None
        size = parse_size(*(cells[index] for index in layout.size)) if layout.size else None
        return Record(image, source, size, subset or get_stem(source)), 1, 1


def _parse_box(cells: Sequence[str], encoding: str) -> tuple[float, float, float, float] | None:
    """Return xyxy, or None if all `cells` are empty."""
    try:
        x, y, third, fourth = map(float, cells)
    except ValueError:
        is_empty = all(cell.strip().lower() in MISSING_VALUES for cell in cells)
        x, y, third, fourth = [math.nan] * 4 if is_empty else map(parse_decimal, cells)
    if math.isnan(x) and all(map(math.isnan, (y, third, fourth))):
        return None
    if encoding == "center":
        return x - third / 2, y - fourth / 2, x + third / 2, y + fourth / 2
    return (x, y, x + third, y + fourth) if encoding == "xywh" else (x, y, third, fourth)


def _parse_via_region(line: int, geometry: dict[str, Any], attributes: dict[str, Any]) -> list[Shape]:
    """The class is the attribute with a name in `CLASS_COLUMNS`, or else the only attribute."""
    if not geometry:
        return []
    texts = {normalize_column_name(key): value.strip() for key, value in attributes.items() if isinstance(value, str)}
    labels = [texts[key] for key in CLASS_COLUMNS if key in texts] or (list(texts.values()) if len(texts) == 1 else [])
    label = next(filter(None, labels), DEFAULT_LABEL)
    if "all_points_x" in geometry:
        points = parse_points(zip(geometry["all_points_x"], geometry["all_points_y"], strict=True))
        return [Shape(label, line, box=bound_points(points), points=points)]
    values = {key: float(value) for key, value in geometry.items() if key != "name"}
    if geometry["name"] == "point":
        return [Shape(label, line, points=[(values["cx"], values["cy"])])]
    if geometry["name"] == "rect":
        x, y = values["x"], values["y"]
        return [Shape(label, line, box=(x, y, x + values["width"], y + values["height"]))]
    radius_x, radius_y = (values["r"], values["r"]) if "r" in values else (values["rx"], values["ry"])
    degrees = math.degrees(values.get("theta", 0))
    return [Shape(label, line, box=bound_ellipse(values["cx"], values["cy"], radius_x, radius_y, degrees))]
