"""Label Studio's JSON, JSON-MIN and CSV exports."""

import json
import posixpath
import re
from collections.abc import Iterator
from functools import cached_property
from typing import Any
from urllib.parse import unquote

from facetrain.core.image_io import IMAGE_SUFFIXES
from facetrain.core.listing import get_suffix
from facetrain.core.parsing import iterate_csv_rows, iterate_json_items
from facetrain.datasets.file_index import get_stem, normalize_name, select_nearest_images
from facetrain.datasets.formats.base import DirectoryDataset
from facetrain.datasets.formats.records import Record, parse_size
from facetrain.datasets.formats.shapes import (
    IGNORE_FLAGS,
    SHAPE_ERRORS,
    Shape,
    add_shapes,
    bound_ellipse,
    bound_points,
    bound_rotated_box,
    parse_points,
)

UPLOAD_PREFIX = re.compile(r"\A[0-9a-f]{8}(-|__)")
LABEL_KEYS = ("rectanglelabels", "polygonlabels", "ellipselabels", "keypointlabels", "labels", "choices")

Region = dict[str, Any]  # the `value` of a result, with `original_width` and `original_height`


class LabelStudio(DirectoryDataset):
    """Of a task's annotations, the ground truth is read, or else the last one. Predictions are not labels."""

    format = "label_studio"
    signatures = tuple(
        (suffix, rb'"(rectanglelabels|polygonlabels|original_width|was_cancelled)"') for suffix in (".json", ".csv")
    )
    location_format = "{source}: tasks[{line}]"

    def read_records(self) -> Iterator[Record]:
        for name in self.file_index.list_by_suffix(".json", ".csv", ".tsv"):
            path, records = self.file_index.get_path(name), dict[str, Record]()
            tasks = iterate_json_items(path) if get_suffix(name) == ".json" else _iterate_csv_tasks(path)
            for index, task in enumerate(tasks):
                if isinstance(task, dict) and (record := self._parse_task(task, name, index)):
                    records[record.image] = record  # JSON-MIN and CSV have an entry for each annotation
            yield from records.values()

    def _parse_task(self, task: dict[str, Any], source: str, index: int) -> Record | None:
        if isinstance(task.get("task"), dict):  # one annotation, as target storage has it
            task = task["task"] | {"annotations": [task]}
        is_minimal = not isinstance(task.get("data"), dict)
        if is_minimal and task.get("annotation_id", task.get("annotator")) in (None, ""):
            return None
        paths = (
            _parse_url(value) for value in (task if is_minimal else task["data"]).values() if isinstance(value, str)
        )
        path = next((path for path in paths if get_suffix(path) in IMAGE_SUFFIXES), None)
        if not (path and (image := self._find_uploaded_image(path, source)) and (size := self.get_label_size(image))):
            return None
        record = Record(image, source, None, get_stem(source))
        try:
            if (regions := _list_minimal_regions(task) if is_minimal else _list_regions(task)) is None:
                return None
            stated_size = (
                parse_size(regions[0].get("original_width"), regions[0].get("original_height")) if regions else None
            )
            # Percentages hold for a resized image too. A transposed size shows an EXIF rotation.
            record.size = stated_size if stated_size in (size, size[::-1]) else None
            shapes = [_parse_region(region, index, record.size or size) for region in regions]
        except SHAPE_ERRORS:
            self.reject_object(record, index, "expected a rectangle, polygon, ellipse or keypoint with numeric values")
        else:
            add_shapes(self, record, shapes)
        return record

    def _find_uploaded_image(self, path: str, source: str) -> str | None:
        if not (images := self.file_index.find_images(path, source)):
            images = select_nearest_images(self._images_by_upload_name.get(_get_upload_name(path), []), source)
        return self.require_one_image(images, source, path)

    @cached_property
    def _images_by_upload_name(self) -> dict[str, list[str]]:
        images: dict[str, list[str]] = {}
        for image in self.file_index.images:
            images.setdefault(_get_upload_name(image), []).append(image)
        return images


def _get_upload_name(path: str) -> str:
    """Return what an upload preserves of a file name: it adds a random prefix, and removes special characters."""
    return re.sub(r"[^-\w.]", "", UPLOAD_PREFIX.sub("", posixpath.basename(normalize_name(path))).replace(" ", "_"))


def _parse_url(url: str) -> str:
    """Return the path in `/data/upload/1/a.jpg`, `/data/local-files/?d=a.jpg` or `https://host/a.jpg?signature`."""
    path, _, query = url.partition("?")
    return unquote(query[2:] if query.startswith("d=") else path)


def _iterate_csv_tasks(path: str) -> Iterator[dict[str, Any]]:
    """Yield each row as a JSON-MIN entry. A cell that is not valid JSON gives a region that is rejected."""
    rows = iterate_csv_rows(path)
    _, header = next(rows, (0, []))
    for _, cells in rows if "annotator" in header else ():
        task: dict[str, Any] = dict(zip(header, cells, strict=False))
        for key in [key for key, cell in task.items() if cell.startswith("[{")]:
            try:
                task[key] = json.loads(task[key])
            except (ValueError, RecursionError):
                task[key] = [{"original_width": None}]
        yield task


def _list_regions(task: dict[str, Any]) -> list[Region] | None:
    """Return None for a task that was skipped or has no annotation."""
    annotations = task.get("annotations") or task.get("completions") or ()
    if not (
        annotations := [entry for entry in annotations if not (entry.get("was_cancelled") or entry.get("skipped"))]
    ):
        return None
    annotation = max(
        annotations[::-1], key=lambda entry: (bool(entry.get("ground_truth")), entry.get("updated_at") or "")
    )
    regions: dict[object, Region] = {}
    for index, result in enumerate(annotation["result"]):
        if _is_region(region := result.get("value", ())):
            region["original_width"], region["original_height"] = map(result.get, ("original_width", "original_height"))
            # A region's geometry, label and attributes may be separate results with one id.
            key = (result.get("id", index), region.get("x"), region.get("y"))
            regions[key] = regions[key] | region if key in regions else region
    return list(regions.values())


def _list_minimal_regions(task: dict[str, Any]) -> list[Region]:
    regions: dict[object, Region] = {}
    for entries in task.values():
        for region in entries if isinstance(entries, list) else ():
            if isinstance(region, dict) and ("original_width" in region or _is_region(region)):
                key = tuple(str(region.get(name)) for name in ("x", "y", "width", "height", "points"))
                regions[key] = regions.get(key, {}) | region
    return list(regions.values())


def _is_region(value: Region) -> bool:
    return "x" in value or "points" in value or "rle" in value


def _parse_region(region: Region, index: int, size: tuple[int, int]) -> Shape:
    """Coordinates are percentages of `size`. A rectangle rotates about its top left corner."""
    label = "face"
    for key in LABEL_KEYS:
        if region.get(key):
            label = str(region[key][0])
            break
    ignore = "choices" in region and any(str(choice).lower() in IGNORE_FLAGS for choice in region["choices"])
    scale_x, scale_y, degrees = size[0] / 100, size[1] / 100, float(region.get("rotation") or 0)
    if "points" in region:
        points = [(x * scale_x, y * scale_y) for x, y in parse_points(region["points"])]
        return Shape(label, index, None, bound_points(points), points, ignore)
    x, y = region["x"] * scale_x, region["y"] * scale_y
    if "radiusX" in region:
        box = bound_ellipse(x, y, region["radiusX"] * scale_x, region["radiusY"] * scale_y, degrees)
    elif "height" in region:
        box = x, y, x + region["width"] * scale_x, y + region["height"] * scale_y
        box = bound_rotated_box(box, degrees, (x, y)) if degrees else box
    else:
        return Shape(label, index, points=[(x, y)])
    return Shape(label, index, None, box, (), ignore)
