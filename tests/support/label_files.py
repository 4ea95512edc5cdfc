"""The same faces written in children label format, in the layouts that the tools export."""

import csv
import io
import json
import zlib
from pathlib import Path
from typing import NamedTuple
from xml.sax.saxutils import escape, quoteattr

import numpy as np

from facetrain.core.image_io import write_image

WIDTH, HEIGHT = 160, 96
LANDMARK_TEMPLATE = np.array([[0.3, 0.35], [0.7, 0.35], [0.5, 0.55], [0.35, 0.75], [0.65, 0.75]])


class LabeledImage(NamedTuple):
    name: str
    boxes: np.ndarray
    points: np.ndarray  # NaN where unlabelled
    labels: list[str]

    def faces(self):
        return zip(self.boxes.tolist(), self.points.tolist(), self.labels, strict=True)


CLASS_NAMES = ["mask", "bare"]
POINT_LABELS = ["LeftEye", "RightEye", "Nose", "MouthLeft", "MouthRight"]
CLASS_IDS = {"mask": "/m/01", "bare": "/m/02"}


def create_images(names, seed=0):
    """The first image has no face. Boxes do not overlap; some faces have no landmarks, and some lack one."""
    rng, images = np.random.default_rng(seed), []
    for count, name in enumerate(names):
        count = count and int(rng.integers(1, 4))
        corner = rng.uniform(0, 15, (count, 2)) + np.arange(count)[:, None] * (52, 12)
        sizes = rng.uniform(20, 35, (count, 2))
        points = corner[:, None] + LANDMARK_TEMPLATE * sizes[:, None]
        points[1:2], points[2:, 3] = np.nan, np.nan
        boxes = np.hstack([corner, corner + sizes])
        images.append(LabeledImage(name, boxes.round(2), points.round(2), [CLASS_NAMES[i % 2] for i in range(count)]))
    return images


def write_text(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")


def write_images(directory, images):
    """Write noise that is identical only for images with the same name and boxes."""
    for image in images:
        rng = np.random.default_rng(zlib.crc32(image.name.encode() + image.boxes.tobytes()))
        write_image(directory / image.name, rng.integers(0, 256, (HEIGHT, WIDTH, 3), np.uint8))


def format_keypoints(points, scale=(1, 1)):
    return [v for x, y in points for v in ((0, 0, 0) if np.isnan(x) else (x / scale[0], y / scale[1], 2))]


def write_coco(path, images, prefix=""):
    entries = [{"id": i, "file_name": prefix + p.name, "width": WIDTH, "height": HEIGHT} for i, p in enumerate(images)]
    annotations = [
        {
            "image_id": i,
            "category_id": CLASS_NAMES.index(label),
            "bbox": [x1, y1, x2 - x1, y2 - y1],
            "keypoints": format_keypoints(points),
        }
        for i, image in enumerate(images)
        for (x1, y1, x2, y2), points, label in image.faces()
    ]
    categories = [{"id": i, "name": label} for i, label in enumerate(CLASS_NAMES)]
    write_text(path, json.dumps({"images": entries, "annotations": annotations, "categories": categories}, indent=1))


def write_yolo(directory, images, style="plain"):
    for image in images:
        rows = []
        for (x1, y1, x2, y2), points, label in image.faces():
            row = np.array([x1 + x2, y1 + y2, 2 * (x2 - x1), 2 * (y2 - y1)]) / 2 / ((WIDTH, HEIGHT) * 2)
            outline = np.array([[x1, y1], [x2, y1], [x2, y2], [x1, y2], [x1, y1]]) / (WIDTH, HEIGHT)
            values = {
                "plain": row,
                "pose": [*row, *format_keypoints(points, (WIDTH, HEIGHT))],
                "face": [*row, *np.nan_to_num(np.array(points) / (WIDTH, HEIGHT), nan=-1).ravel()],
                "polygon": outline.ravel(),
            }[style]
            rows.append(" ".join([str(CLASS_NAMES.index(label)), *(f"{value:.6f}" for value in values)]) + "\n")
        write_text((directory / image.name).with_suffix(".txt"), "".join(rows))


def write_voc(directory, images):
    for image in images:
        objects = "".join(
            f"<object>\n<name>{label}</name>\n<difficult>0</difficult>\n"
            f"<bndbox><xmin>{x1}</xmin><xmax>{x2}</xmax><ymin>{y1}</ymin><ymax>{y2}</ymax></bndbox>\n</object>\n"
            for (x1, y1, x2, y2), _, label in image.faces()
        )
        write_text(
            (directory / image.name).with_suffix(".xml"),
            f'<?xml version="1.0" encoding="utf-8"?>\n<annotation>\n<filename>C:\\a\\{escape(image.name)}</filename>\n'
            f"<size><width>{WIDTH}</width><height>{HEIGHT}</height></size>\n{objects}</annotation>\n",
        )


def write_cvat(path, subsets):
    lines = ['<?xml version="1.0" encoding="utf-8"?>', "<annotations>", "<version>1.1</version>"]
    for subset, images in subsets.items():
        for image in images:
            lines.append(f'<image name={quoteattr(image.name)} subset="{subset}" width="{WIDTH}" height="{HEIGHT}">')
            for (x1, y1, x2, y2), points, label in image.faces():
                lines.append(f'<box label="{label}" xtl="{x1}" ytl="{y1}" xbr="{x2}" ybr="{y2}"></box>')
                if np.isfinite(points).all():
                    lines.append(f'<points label="five" points="{";".join(f"{x},{y}" for x, y in points)}"></points>')
                elif np.isfinite(points).any():
                    children = (
                        f'<points outside="{int(np.isnan(x))}" points="{x},{y}"/>'.replace("nan", "0")
                        for x, y in points
                    )
                    lines.append(f'<skeleton label="five">{"".join(children)}</skeleton>')
            lines.append("</image>")
    write_text(path, "\n".join([*lines, "</annotations>"]))


def format_csv(rows, delimiter=","):
    buffer = io.StringIO()
    csv.writer(buffer, delimiter=delimiter, lineterminator="\n").writerows(rows)
    return buffer.getvalue()


def list_named_points(points):
    """Return `(label, [x, y])` of the finite points, in reverse order so that only the labels give the order."""
    return [(label, point) for label, point in zip(POINT_LABELS, points, strict=True) if np.isfinite(point[0])][::-1]


def write_labelme(directory, images):
    for image in images:
        shapes = []
        for (x1, y1, x2, y2), points, label in image.faces():
            shapes.append({"label": label, "points": [[x2, y1], [x1, y2]], "group_id": None, "shape_type": "rectangle"})
            shapes += [{"label": name, "points": [xy], "shape_type": "point"} for name, xy in list_named_points(points)]
        content = {"version": "5.0.1", "flags": {}, "shapes": shapes, "imagePath": f"..\\old\\{image.name}"}
        content |= {"imageData": None, "imageHeight": HEIGHT, "imageWidth": WIDTH}
        write_text((directory / image.name).with_suffix(".json"), json.dumps(content, indent=2))


def create_label_studio_result(region_type, label, **value):
    return {
        "type": region_type,
        "from_name": region_type,
        "to_name": "image",
        "original_width": WIDTH,
        "original_height": HEIGHT,
        "value": value | {region_type: [label]},
    }


def write_label_studio(path, images, export="json"):
    """`export` is "json", "json_min" or "csv"."""
    tasks, entries = [], []
    for index, image in enumerate(images):
        results = []
        for box, points, label in image.faces():
            x1, y1, x2, y2 = (np.divide(box, (WIDTH, HEIGHT) * 2) * 100).tolist()
            results.append(
                create_label_studio_result("rectanglelabels", label, x=x1, y=y1, width=x2 - x1, height=y2 - y1)
            )
            results += [
                create_label_studio_result("keypointlabels", name, x=100 * x / WIDTH, y=100 * y / HEIGHT, width=0.3)
                for name, (x, y) in list_named_points(points)
            ]
        upload_name = "".join(char for char in image.name.replace(" ", "_") if char not in "()[]")
        data = {"image": f"/data/upload/1/0a1b2c3d-{upload_name}"}
        tasks.append({"id": index, "annotations": [{"result": results, "was_cancelled": False}], "data": data})
        entries.append(data | {"annotator": 1, "annotation_id": index, "rectanglelabels": [], "keypointlabels": []})
        for result in results:
            entries[-1][result["type"]].append(result["value"] | {"original_width": WIDTH, "original_height": HEIGHT})
    if export == "csv":
        rows = [
            [json.dumps(value) if isinstance(value, list) else value for value in entry.values()] for entry in entries
        ]
        write_text(path, format_csv([list(entries[0]), *rows]))
    else:
        write_text(path, json.dumps(tasks if export == "json" else entries, indent=1))


def write_open_images(path, images):
    rows = [["ImageID", "Source", "LabelName", "Confidence", "XMin", "XMax", "YMin", "YMax", "IsGroupOf"]]
    rows += [
        [Path(image.name).stem, "xclick", CLASS_IDS[label], 1, x1 / WIDTH, x2 / WIDTH, y1 / HEIGHT, y2 / HEIGHT, 0]
        for image in images
        for (x1, y1, x2, y2), _, label in image.faces()
    ]
    write_text(path, format_csv([*rows, ["not_downloaded", "xclick", "/m/01", 1, 0, 1, 0, 1, 0]]))
    write_text(
        path.with_name("class-descriptions-boxable.csv"), format_csv(zip(CLASS_IDS.values(), CLASS_IDS, strict=True))
    )


def write_oid_toolkit(directory, images):
    for image in images:
        rows = "".join(f"{label} {x1} {y1} {x2} {y2}\n" for (x1, y1, x2, y2), _, label in image.faces())
        write_text((directory / "Label" / image.name).with_suffix(".txt"), rows)


def write_box_csv(path, images):
    """TensorFlow's columns, as Roboflow exports them. An image without faces has a row with empty cells."""
    rows = [["filename", "width", "height", "class", "xmin", "ymin", "xmax", "ymax"]]
    for image in images:
        faces = [[label, *box] for box, _, label in image.faces()] or [[""] * 5]
        rows += [[image.name, WIDTH, HEIGHT, *face] for face in faces]
    write_text(path, format_csv(rows))


def write_layout(layout, root, train, val):
    """Write one of `LAYOUTS`."""
    data, _, tool = layout.partition("/")
    splits = {"train": train, "valid": val}
    if tool == "roboflow":
        for split, images in splits.items():
            write_images(root / split / ("images" if data == "yolo" else ""), images)
            {
                "coco": lambda s=split, i=images: write_coco(root / s / "_annotations.coco.json", i),
                "yolo": lambda s=split, i=images: write_yolo(root / s / "labels", i, "polygon"),
                "voc": lambda s=split, i=images: write_voc(root / s, i),
                "csv": lambda s=split, i=images: write_box_csv(root / s / "_annotations.csv", i),
            }[data]()
        write_text(root / "README.roboflow.txt", "Exported")
        write_text(root / "data.yaml", f"train: ../train/images\nval: ../valid/images\nnc: 2\nnames: {CLASS_NAMES}\n")
    elif layout == "coco/official":
        for split, images in (("train2017", train), ("val2017", val)):
            write_images(root / split, images)
            write_coco(root / "annotations" / f"instances_{split}.json", images)
            write_text(
                root / "annotations" / f"captions_{split}.json", '{"images": [], "annotations": [{"caption": "a"}]}'
            )
    elif layout == "yolo/ultralytics":
        for split, images in (("a", train), ("b", val)):
            write_images(root / "images" / split, images)
            write_yolo(root / "labels" / split, images, "pose")
        write_text(
            root / "faces.yaml", "train: images/a\nval: images/b\nkpt_shape: [5, 3]\nnames:\n  0: mask\n  1: bare\n"
        )
    elif layout == "yolo/darknet":
        for split, images in splits.items():
            write_images(root / f"obj_{split}_data", images)
            write_yolo(root / f"obj_{split}_data", images, "face")
            write_text(root / f"{split}.txt", "".join(f"data/obj_{split}_data/{image.name}\n" for image in images))
        write_text(root / "obj.names", "mask\nbare\n")
    elif layout == "voc/official":
        for split, images in (("train", train), ("val", val)):
            renamed = [image._replace(name=f"{split}{image.name}") for image in images]
            write_images(root / "JPEGImages", renamed)
            write_voc(root / "Annotations", renamed)
            write_text(
                root / "ImageSets/Main" / f"{split}.txt", "".join(f"{Path(image.name).stem}\n" for image in renamed)
            )
    elif data == "labelme":
        for split, images in splits.items():
            write_images(root / split / "images", images)
            write_labelme(root / split / "labels", images)
    elif data == "label_studio":
        for split, images in splits.items():
            write_images(root / split, images)
            write_label_studio(root / split / f"project-1.{'csv' if tool == 'csv' else 'json'}", images, tool)
    elif data == "open_images":
        for split, images in (("train", train), ("validation", val)):
            write_images(root / split / "Faces", images)
            if tool == "toolkit":
                write_oid_toolkit(root / split / "Faces", images)
            else:
                write_open_images(root / "csv_folder" / f"{split}-annotations-bbox.csv", images)
    else:
        assert layout == "cvat/project"
        for split, images in (("Train", train), ("Validation", val)):
            write_images(root / "images" / split, images)
        write_cvat(root / "annotations.xml", {"Train": train, "Validation": val})
    return data


LANDMARK_LAYOUTS = ["coco/official", "coco/roboflow", "yolo/ultralytics", "yolo/darknet", "cvat/project"]
LANDMARK_LAYOUTS += ["labelme/labelme", "label_studio/json", "label_studio/json_min", "label_studio/csv"]
LAYOUTS = [*LANDMARK_LAYOUTS, "yolo/roboflow", "voc/official", "voc/roboflow", "csv/roboflow"]
LAYOUTS += ["open_images/official", "open_images/toolkit"]


def write_flat_dataset(data, root, images):
    """One directory without splits, as LabelImg and most Kaggle sets have it."""
    write_images(root / "images", images)
    if data == "coco":
        write_coco(root / "annotations" / "instances_default.json", images)
    elif data == "cvat":
        write_cvat(root / "annotations.xml", {"default": images})
    elif data == "yolo":
        write_yolo(root / "labels", images)
        write_text(root / "labels" / "classes.txt", "mask\nbare\n")
    elif data == "labelme":
        write_labelme(root / "images", images)
    elif data == "label_studio":
        write_label_studio(root / "project-1.json", images)
    elif data == "open_images":
        write_open_images(root / "annotations-bbox.csv", images)
    elif data == "csv":
        write_box_csv(root / "faces.csv", images)
    else:
        write_voc(root / "annotations", images)
    return root
