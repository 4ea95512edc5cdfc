"""COCO's JSON: boxes, crowd regions, and keypoints if there are five."""

import re
from collections import Counter
from collections.abc import Iterator
from functools import lru_cache
from itertools import batched
from typing import Any

from facetrain.core.errors import FacetrainError, get_first_line
from facetrain.core.parsing import read_json
from facetrain.datasets.file_index import get_stem
from facetrain.datasets.formats.base import DirectoryDataset
from facetrain.datasets.formats.records import Record, parse_keypoints, parse_size
from facetrain.datasets.formats.shapes import SHAPE_ERRORS, Point, compute_polygon_area, parse_points

INTEGRAL_DECIMAL = re.compile(r"(-?\d+)\.0*")
TRUE_VALUES = (1, "1", "1.0")


def normalize_id(value: Any) -> Any:
    """Return an integral float as an int: pandas writes `1.0` for the id 1, and pycocotools matches the two."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


@lru_cache(maxsize=1024)
def format_id(value: Any) -> str:
    """Return one key for the ids `1`, `1.0`, `"1"` and `"1.0"`."""
    text = str(normalize_id(value))
    return match[1] if "." in text and (match := INTEGRAL_DECIMAL.fullmatch(text)) else text


class Coco(DirectoryDataset):
    """Every JSON file under the root that has `images` and `annotations`. Its name or its directory gives the split."""

    format = "coco"
    signatures = ((".json", rb'(?s)\A[^[{]*\{.*"(images|annotations|categories|licenses)"\s*:'),)
    location_format = "{source}: annotations[{line}]"  # the file is often one line

    @property
    def face_category_id(self) -> object:
        """The id of the face category with the most boxes."""
        return next(iter(self.category_ids.values()), 1)

    def read_records(self) -> Iterator[Record]:
        category_ids, box_counts = dict[str, object](), Counter[str]()
        for name in self.file_index.list_by_suffix(".json"):
            content = read_json(self.file_index.get_path(name))
            if not (isinstance(content, dict) and {"images", "annotations"} <= content.keys()):
                continue
            try:
                is_captions = any("caption" in entry for entry in content["annotations"][:1])
                records = [] if is_captions else self._parse_file(name, content, category_ids)
            except (KeyError, TypeError, AttributeError) as error:
                raise FacetrainError(
                    f"{self.root / name} is not valid COCO ({type(error).__name__}: {get_first_line(error)}); "
                    "each image needs an id and a file_name, and each category an id"
                ) from error
            del content
            for record in records:
                box_counts.update(record.labels)
                yield record
        labels = (label for label, _ in box_counts.most_common() if self.is_face_class(label))
        self.category_ids = {label: category_ids[label] for label in labels if category_ids[label] is not None}

    def _parse_file(self, name: str, content: dict[str, Any], category_ids: dict[str, object]) -> list[Record]:
        """Return the records of one file, and add its categories to `category_ids`."""
        labels: dict[str, str] = {}  # by category id
        for category in content.get("categories") or ():
            key = format_id(category["id"])
            labels[key] = str(category.get("name", key))
            category_ids.setdefault(labels[key], normalize_id(category["id"]))
        records, subset = dict[str, Record | None](), get_stem(name)
        for entry in content["images"]:
            if (image_id := format_id(entry["id"])) in records:
                raise FacetrainError(f"{self.root / name} gives the id {image_id} to two images; make each one unique")
            records[image_id] = None
            if image := self.find_image(entry["file_name"], name):
                records[image_id] = Record(image, name, parse_size(entry.get("width"), entry.get("height")), subset)
                self.image_ids[image] = normalize_id(entry["id"])

        for index, entry in enumerate(content["annotations"]):
            if (record := records.get(image_id := format_id(entry.get("image_id")))) is None:
                if image_id not in records:
                    self.reject_object(Record("", name), index, f"the file lists no image with the id {image_id}")
                continue
            try:
                x, y, width, height = map(float, entry["bbox"])
                if len(keypoints := entry.get("keypoints") or ()) == 15:
                    record.landmarks[len(record.labels)] = parse_keypoints(list(map(float, keypoints)))
            except (KeyError, TypeError, ValueError, OverflowError):
                self.reject_object(record, index, "expected a bbox of four numbers")
                continue
            if (key := format_id(entry.get("category_id"))) not in labels:
                labels[key] = key
                category_ids.setdefault(key, normalize_id(entry.get("category_id")))
            if (parts := entry.get("segmentation")) and (polygon := _parse_polygon(parts)):
                record.polygons[len(record.labels)] = polygon
            ignore = entry.get("iscrowd") in TRUE_VALUES or entry.get("ignore") in TRUE_VALUES
            record.add_box(labels[key], index, (x, y, x + width, y + height), ignore)
        return [record for record in records.values() if record]


def _parse_polygon(segmentation: Any) -> list[Point] | None:
    """Return the largest polygon; None for a run-length mask or a malformed value, which leaves the box valid."""
    try:
        polygon = max((parse_points(batched(part, 2)) for part in segmentation), key=compute_polygon_area)
    except SHAPE_ERRORS:
        return None
    return polygon if len(polygon) > 2 else None
