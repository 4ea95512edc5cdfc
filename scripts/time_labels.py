"""Time from the `train` command to the end of its first step on a large data set, and peak memory, by label format.

    python scripts/time_labels.py [--images 130000] [FORMAT ...]

The data sets are synthetic: blank JPEG files, with WIDER's mean of 12.3 boxes per image. The second run of each format
finds the labels in the cache. A run on 100 images gives the time that does not depend on the data.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from facetrain.core.image_io import encode_image
from facetrain.datasets.cache import MIN_FILE_AGE_NS
from facetrain.evaluation.reporting.tables import format_markdown_table

WIDTH, HEIGHT, IMAGES_PER_DIRECTORY, BASELINE_IMAGE_COUNT = 1024, 768, 1000, 100
TRAIN_ONE_STEP = """
import os, resource, sys
from facetrain.cli import main
from facetrain.training.network.module import DetectionModule
def exit_after_step(*_):
    print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, flush=True)
    os._exit(0)
DetectionModule.on_train_batch_end = exit_after_step
main(["train", "model=kestrel", *sys.argv[1:]])
"""
# By format: the template of a box, the separator of boxes, and the template of an image.
TEMPLATES = {
    "coco": (
        '{{"image_id": {index}, "category_id": 1, "iscrowd": 0, "area": 1, "segmentation": [], '
        '"bbox": [{x}, {y}, {w}, {h}]}}',
        ", ",
        "{boxes}",
    ),
    "yolo": ("0 {center_x:.6f} {center_y:.6f} {width:.6f} {height:.6f}", "\n", "{boxes}\n"),
    "voc": (
        "<object><name>face</name><pose>Unspecified</pose><truncated>0</truncated><difficult>0</difficult>"
        "<bndbox><xmin>{x}</xmin><ymin>{y}</ymin><xmax>{x2}</xmax><ymax>{y2}</ymax></bndbox></object>",
        "\n",
        f"<annotation><size><width>{WIDTH}</width><height>{HEIGHT}</height></size>\n{{boxes}}</annotation>",
    ),
    "cvat": (
        '<box label="face" source="manual" occluded="0" xtl="{x}" ytl="{y}" xbr="{x2}" ybr="{y2}">\n</box>',
        "\n",
        f'<image name="{{name}}" width="{WIDTH}" height="{HEIGHT}">\n{{boxes}}</image>',
    ),
    "labelme": (
        '{{"label": "face", "points": [[{x}, {y}], [{x2}, {y2}]], "group_id": null, "shape_type": "rectangle", '
        '"flags": {{}}}}',
        ", ",
        '{{"shapes": [{boxes}], "imagePath": "{name}", "imageData": null}}',
    ),
    "label_studio": (
        f'{{{{"original_width": {WIDTH}, "original_height": {HEIGHT}, "type": "rectanglelabels", "value": '
        '{{"x": {percent[0]}, "y": {percent[1]}, "width": {percent[2]}, "height": {percent[3]}, "rotation": 0, '
        '"rectanglelabels": ["face"]}}}}',
        ", ",
        '{{"annotations": [{{"result": [{boxes}]}}], "data": {{"image": "/data/local-files/?d={name}"}}}}',
    ),
    "open_images": ("{index},xclick,/m/0dzct,1,{left:.6f},{right:.6f},{top:.6f},{bottom:.6f},0", "\n", "{boxes}"),
    "csv": (f"{{name}},{WIDTH},{HEIGHT},face,{{x}},{{y}},{{x2}},{{y2}}", "\n", "{boxes}"),
    "retinaface": ("{x} {y} {w} {h}" + " {x}.5 {y}.5 0.0" * 5 + " 0.9", "\n", "# {name}\n{boxes}"),
}
SUFFIXES = {"yolo": "txt", "voc": "xml", "labelme": "json"}  # of the formats with a file for each image

Boxes = dict[str, list[list[int]]]  # xywh, by image name


def format_image_labels(label_format: str, index: int, name: str, boxes: list[list[int]]) -> str:
    box_template, separator, image_template = TEMPLATES[label_format]
    rows = []
    for x, y, w, h in boxes:
        left, top, width, height = x / WIDTH, y / HEIGHT, w / WIDTH, h / HEIGHT
        values: dict[str, object] = {
            "x": x,
            "y": y,
            "w": w,
            "h": h,
            "x2": x + w,
            "y2": y + h,
            "index": index,
            "name": name,
        }
        values |= {"left": left, "top": top, "right": left + width, "bottom": top + height}
        values |= {"center_x": left + width / 2, "center_y": top + height / 2, "width": width, "height": height}
        rows.append(box_template.format(percent=(100 * left, 100 * top, 100 * width, 100 * height), **values))
    return image_template.format(name=name, boxes=separator.join(rows))


def create_label_files(label_format: str, boxes: Boxes) -> Iterator[tuple[str, str]]:
    texts = (format_image_labels(label_format, index, name, boxes[name]) for index, name in enumerate(boxes))
    if suffix := SUFFIXES.get(label_format):
        yield from zip((f"labels/{name.removesuffix('jpg')}{suffix}" for name in boxes), texts, strict=True)
        return
    images = [{"id": index, "file_name": name, "width": WIDTH, "height": HEIGHT} for index, name in enumerate(boxes)]
    name, start, separator, end = {
        "coco": ("labels.json", f'{{"images": {json.dumps(images)}, "annotations": [', ", ", "]}"),
        "cvat": ("annotations.xml", "<annotations>\n", "\n", "</annotations>"),
        "label_studio": ("project.json", "[", ", ", "]"),
        "open_images": ("boxes.csv", "ImageID,Source,LabelName,Confidence,XMin,XMax,YMin,YMax,IsGroupOf\n", "\n", ""),
        "csv": ("boxes.csv", "filename,width,height,class,xmin,ymin,xmax,ymax\n", "\n", ""),
        "retinaface": ("train/label.txt", "", "\n", ""),
    }[label_format]
    yield name, start + separator.join(texts) + end


def write_images(directory: Path, image_count: int) -> Boxes:
    content, rng = encode_image(np.full((HEIGHT, WIDTH, 3), 128, np.uint8), ".jpg"), np.random.default_rng(0)
    names = [f"{index // IMAGES_PER_DIRECTORY}/{index}.jpg" for index in range(image_count)]
    for index, name in enumerate(names):
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        # A comment segment before the end marker makes each file unique, as identical files stay in one split.
        (directory / name).write_bytes(content[:-2] + b"\xff\xfe\x00\x06" + index.to_bytes(4) + content[-2:])
    box_counts = np.maximum(rng.poisson(12.3, image_count), 1)
    return {
        name: rng.integers((0, 0, 10, 10), (600, 600, 90, 90), (box_count, 4)).tolist()
        for name, box_count in zip(names, box_counts, strict=True)
    }


def write_dataset(label_format: str, boxes: Boxes, image_directory: Path) -> Path:
    root = image_directory.with_name(label_format)
    for name, text in create_label_files(label_format, boxes):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    (root / ("train/images" if label_format == "retinaface" else "images")).symlink_to(image_directory)
    time.sleep(MIN_FILE_AGE_NS / 1e9)  # newer files are not cached
    return root


def measure_first_step(label_format: str, root: Path) -> str:
    with tempfile.TemporaryDirectory() as run_directory:
        overrides = [f"data={label_format}", f"data.root={root}", f"run_dir={run_directory}/run"]
        environment = os.environ | {"FACETRAIN_CACHE": str(root.with_name("cache"))}
        start_time = time.perf_counter()
        output = subprocess.check_output([sys.executable, "-c", TRAIN_ONE_STEP, *overrides], env=environment)
        return f"{time.perf_counter() - start_time:.1f} s, {int(output.split()[-1]) / 1e6:.1f} GB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("formats", nargs="*", choices=TEMPLATES, metavar="FORMAT", help="default: all")
    parser.add_argument("--images", type=int, default=130_000)
    args, rows = parser.parse_args(), []
    for image_count, formats in ((BASELINE_IMAGE_COUNT, ["coco"]), (args.images, args.formats or TEMPLATES)):
        with tempfile.TemporaryDirectory() as directory:
            boxes = write_images(image_directory := Path(directory, "images"), image_count)
            for label_format in formats:
                root = write_dataset(label_format, boxes, image_directory)
                results = [measure_first_step(label_format, root) for _ in range(2)]
                rows.append([label_format, f"{image_count:,}", *results])
    print(format_markdown_table(["Format", "Images", "First run", "Second run"], rows))


if __name__ == "__main__":
    main()
