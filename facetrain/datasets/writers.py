"""Serializing samples as the label files of a data set.

Only the standard library is used, as facetrain-inference has neither lxml nor PyYAML.
"""

import json
import posixpath
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple
from xml.etree.ElementTree import Element, SubElement, indent, tostring

import numpy as np

from facetrain.core.detections import MIRRORED_LANDMARKS
from facetrain.core.sample import Sample
from facetrain.datasets.formats.shapes import LANDMARK_NAMES

IMAGE_DIRECTORY, VOC_IMAGE_DIRECTORY = "images", "JPEGImages"
DEFAULT_CLASS_NAMES = ("face",)
LABELME_VERSION = "5.0.1"  # of the file format, which later releases of labelme still read

# Takes samples with a `size` and a `name` relative to the image directory, and a one-line description of their origin.
# Yields the relative path and the text of each label file.
LabelWriter = Callable[[Sequence[Sample], str], Iterator[tuple[str, str]]]


class _Face(NamedTuple):
    class_id: int
    class_name: str
    box: list[float]
    landmarks: list[list[float]]  # five points, or none


def serialize_coco(samples: Sequence[Sample], description: str) -> Iterator[tuple[str, str]]:
    images, annotations = [], list[dict[str, Any]]()
    for image_id, sample in enumerate(samples, 1):
        width, height = _get_size(sample)
        images.append({"id": image_id, "file_name": sample.name, "width": width, "height": height})
        for face in _list_faces(sample):
            x1, y1, x2, y2 = face.box
            annotation = {
                "id": len(annotations) + 1,
                "image_id": image_id,
                "category_id": face.class_id + 1,
                "bbox": [x1, y1, round(x2 - x1, 2), round(y2 - y1, 2)],
                "area": round((x2 - x1) * (y2 - y1), 2),
                "segmentation": [],
                "iscrowd": 0,
            }
            keypoints = [value for point in face.landmarks for value in (*point, 2)]
            annotations.append(annotation | ({"keypoints": keypoints, "num_keypoints": 5} if keypoints else {}))
    skeleton = {"keypoints": LANDMARK_NAMES, "skeleton": []} if _has_landmarks(samples) else {}
    categories = [
        {"id": index, "name": name, "supercategory": ""} | skeleton
        for index, name in enumerate(_get_class_names(samples[0]), 1)
    ]
    content = {"info": {"description": description}, "licenses": [], "categories": categories, "images": images}
    yield "annotations/instances_default.json", json.dumps(content | {"annotations": annotations})


def serialize_yolo(samples: Sequence[Sample], description: str) -> Iterator[tuple[str, str]]:
    """With landmarks, the rows are those of Ultralytics' pose task, which rejects a point outside the image."""
    has_landmarks = _has_landmarks(samples)
    for sample in samples:
        (width, height), rows = _get_size(sample), []
        for face in _list_faces(sample):
            x1, y1, x2, y2 = np.divide(face.box, (width, height) * 2)
            row = f"{face.class_id} {(x1 + x2) / 2:.6f} {(y1 + y2) / 2:.6f} {x2 - x1:.6f} {y2 - y1:.6f}"
            for x, y in face.landmarks or [[-1, -1]] * 5 * has_landmarks:
                row += f" {x / width:.6f} {y / height:.6f} 2" if 0 <= x <= width and 0 <= y <= height else " 0 0 0"
            rows.append(f"{row}\n")
        yield f"labels/{_replace_suffix(sample, '.txt')}", "".join(rows)
    lines = [
        f"# {description}",
        f"train: {IMAGE_DIRECTORY}",
        f"val: {IMAGE_DIRECTORY}  # Ultralytics requires it; list other images to validate with Ultralytics",
        f"names: {json.dumps(_get_class_names(samples[0]), ensure_ascii=False)}",
        *(["kpt_shape: [5, 3]", f"flip_idx: {MIRRORED_LANDMARKS}"] if has_landmarks else []),
    ]
    yield "data.yaml", "\n".join(lines) + "\n"


def serialize_voc(samples: Sequence[Sample], description: str) -> Iterator[tuple[str, str]]:
    for sample in samples:
        root, (width, height) = Element("annotation"), _get_size(sample)
        _add_children(root, folder=VOC_IMAGE_DIRECTORY, filename=sample.name)
        _add_children(SubElement(root, "source"), annotation=description)
        _add_children(SubElement(root, "size"), width=width, height=height, depth=3)
        for face in _list_faces(sample):
            element, (x1, y1, x2, y2) = SubElement(root, "object"), face.box
            _add_children(element, name=face.class_name, pose="Unspecified", truncated=0, difficult=0)
            _add_children(SubElement(element, "bndbox"), xmin=x1, ymin=y1, xmax=x2, ymax=y2)
        yield f"Annotations/{_replace_suffix(sample, '.xml')}", _serialize_xml(root)
    stems = "".join(f"{_replace_suffix(sample, '')}\n" for sample in samples)
    yield "ImageSets/Main/default.txt", stems
    # CVAT and Datumaro assume VOC's twenty classes without this file.
    yield "labelmap.txt", "".join(f"{name}:::\n" for name in _get_class_names(samples[0]))


def serialize_cvat(samples: Sequence[Sample], description: str) -> Iterator[tuple[str, str]]:
    root = Element("annotations")
    _add_children(root, version="1.1")
    task = SubElement(SubElement(root, "meta"), "task")
    _add_children(task, name=description, size=len(samples), mode="annotation")
    labels = SubElement(task, "labels")
    for name in _get_class_names(samples[0]):
        _add_children(SubElement(labels, "label"), name=name, type="any", attributes="")
    for image_id, sample in enumerate(samples):
        width, height = _get_size(sample)
        image = SubElement(root, "image", id=str(image_id), name=sample.name, width=str(width), height=str(height))
        for group_id, face in enumerate(_list_faces(sample), 1):
            common = {"label": face.class_name, "source": "auto", "occluded": "0", "group_id": str(group_id)}
            SubElement(image, "box", common | dict(zip(("xtl", "ytl", "xbr", "ybr"), map(str, face.box), strict=True)))
            if face.landmarks:
                SubElement(image, "points", common, points=";".join(f"{x},{y}" for x, y in face.landmarks))
    yield "annotations.xml", _serialize_xml(root)


def serialize_labelme(samples: Sequence[Sample], description: str) -> Iterator[tuple[str, str]]:
    """Each file is beside its image, where labelme looks for it."""
    for sample in samples:
        (width, height), shapes = _get_size(sample), []
        for group_id, face in enumerate(_list_faces(sample), 1):
            parts = [(face.class_name, "rectangle", [face.box[:2], face.box[2:]])]
            parts += [(name, "point", [point]) for name, point in zip(LANDMARK_NAMES, face.landmarks, strict=False)]
            shapes += [
                {"label": label, "points": points, "group_id": group_id, "shape_type": shape_type, "flags": {}}
                for label, shape_type, points in parts
            ]
        content = {"version": LABELME_VERSION, "description": description, "flags": {}, "shapes": shapes}
        image = {"imagePath": posixpath.basename(sample.name), "imageData": None}
        text = json.dumps(content | image | {"imageHeight": height, "imageWidth": width}, indent=2)
        yield f"{IMAGE_DIRECTORY}/{_replace_suffix(sample, '.json')}", text


LABEL_WRITERS: dict[str, LabelWriter] = {
    "coco": serialize_coco,
    "yolo": serialize_yolo,
    "voc": serialize_voc,
    "cvat": serialize_cvat,
    "labelme": serialize_labelme,
}


def get_image_directory(label_format: str) -> str:
    return VOC_IMAGE_DIRECTORY if label_format == "voc" else IMAGE_DIRECTORY


def _list_faces(sample: Sample) -> list[_Face]:
    """Round the coordinates to 0.01 pixels."""
    class_ids = [0] * len(sample.boxes) if sample.class_ids is None else sample.class_ids.tolist()
    boxes, landmarks = (array.astype(float).round(2).tolist() for array in (sample.boxes, sample.landmarks))
    return [
        _Face(class_id, _get_class_names(sample)[class_id], box, points if np.isfinite(points).all() else [])
        for class_id, box, points in zip(class_ids, boxes, landmarks, strict=True)
    ]


def _get_class_names(sample: Sample) -> tuple[str, ...]:
    return sample.class_names or DEFAULT_CLASS_NAMES


def _get_size(sample: Sample) -> tuple[int, int]:
    assert sample.size is not None
    return sample.size


def _has_landmarks(samples: Sequence[Sample]) -> bool:
    return any(np.isfinite(sample.landmarks).any() for sample in samples)


def _replace_suffix(sample: Sample, suffix: str) -> str:
    return posixpath.splitext(sample.name)[0] + suffix


def _add_children(parent: Element, /, **texts: object) -> None:
    for tag, text in texts.items():
        SubElement(parent, tag).text = str(text)


def _serialize_xml(root: Element) -> str:
    indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{tostring(root, "unicode")}\n'
