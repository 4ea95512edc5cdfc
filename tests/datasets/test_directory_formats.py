"""What all directory formats have in common."""

import json
import re
import unicodedata
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support import label_files
from support.helpers import read_directory_contents, write_wider
from support.label_files import LANDMARK_LAYOUTS, LAYOUTS, create_images, write_flat_dataset, write_layout, write_text

from facetrain import FacetrainError
from facetrain.configuration.compose import compose_config
from facetrain.configuration.schema import parse_config
from facetrain.core import file_io
from facetrain.core.image_io import read_image, read_image_size
from facetrain.datasets.base import split_hold_out
from facetrain.datasets.formats.registry import DIRECTORY_FORMATS, detect_formats, read_label_samples
from facetrain.datasets.formats.retinaface import RetinaFace
from facetrain.datasets.public.wider import WiderFace
from facetrain.datasets.validation import filter_valid_samples
from facetrain.training.splits import DatasetSplits

NAMES = ["0.jpg", "a b (1).png", "café [2].jpg", "v1.2.jpg"]
TRAIN, VAL = create_images(NAMES), create_images(NAMES[:3], seed=1)  # the splits share names, as exports often do
MANY_IMAGES = create_images([f"{i:03}.jpg" for i in range(40)])


def assert_same_labels(samples, items, points=False):
    assert len(samples) == len(items)
    for sample, image in zip(samples, items, strict=True):
        np.testing.assert_allclose(sample.boxes, image.boxes, atol=0.01)
        np.testing.assert_allclose(sample.landmarks, image.points if points else image.points * np.nan, atol=0.01)


def select_representable(data, items):
    """Open Images cannot describe an image without faces, which is the first."""
    return items[1:] if data.startswith("open_images") else items


def convert_to_other_platforms(root):
    """Give each text file a BOM, CRLF, tabs and blank rows, and each file an upper-case suffix and NFD accents."""
    for path, content in read_directory_contents(root).items():
        if path.suffix not in (".jpg", ".png"):
            text = content.decode()
            text = text if path.suffix == ".csv" else re.sub(r"(?<=\d) (?=[-\d])|^  ", "\t", text, flags=re.MULTILINE)
            path.write_bytes(("\ufeff\n" + text.replace("\n", " \n\n")).replace("\n", "\r\n").encode())
        path.rename(path.with_name(unicodedata.normalize("NFD", path.stem) + path.suffix.upper()))
        write_text(path.with_name(f"._{path.name}"), "AppleDouble metadata")


@pytest.mark.parametrize("is_converted", [False, True])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_faces(layout, is_converted, tmp_path):
    root = tmp_path / "test données (v2) [x]"
    train, val = (select_representable(layout, items) for items in (TRAIN, VAL))
    data = write_layout(layout, root, train, val)
    if is_converted:
        convert_to_other_platforms(root)
    dataset = DIRECTORY_FORMATS[data](root)
    for samples, items in zip(dataset.read_splits(), (train, val), strict=True):
        assert_same_labels(samples, items, layout in LANDMARK_LAYOUTS)
    assert dataset.problems == [] and dataset.notes == ["Classes taken as faces: bare (4), mask (6)."]
    assert detect_formats(root)[0] == data


@pytest.mark.parametrize("data", DIRECTORY_FORMATS)
def test_classes_are_selected_by_name(data, tmp_path):
    write_flat_dataset(data, tmp_path, TRAIN)
    dataset = DIRECTORY_FORMATS[data](tmp_path, classes=["MASK"])
    train, val = dataset.read_splits()
    assert val is None and "As background: bare" in dataset.notes[0]
    assert [len(sample.boxes) for sample in train] == [
        image.labels.count("mask") for image in select_representable(data, TRAIN)
    ]
    with pytest.raises(FacetrainError, match=r"'hat'.*bare.*mask"):
        DIRECTORY_FORMATS[data](tmp_path, classes="hat").read_splits()


@pytest.mark.parametrize("data", DIRECTORY_FORMATS)
@pytest.mark.parametrize(
    ("classes", "expected_names"), [(None, ("bare", "mask")), (["Mask", "bare"], ("mask", "bare")), ("mask", ("mask",))]
)
def test_multi_class_ids_have_one_order_in_all_splits(data, classes, expected_names, tmp_path):
    splits = {"train": TRAIN[1:], "val": [VAL[1]._replace(labels=["mask"] * len(VAL[1].labels))]}
    for split, items in splits.items():
        write_flat_dataset(data, tmp_path / split, items)
    dataset = DIRECTORY_FORMATS[data](tmp_path, classes, multi_class=True)
    for samples, items in zip(dataset.read_splits(), splits.values(), strict=True):
        for sample, image in zip(samples, items, strict=True):
            assert sample.class_names == dataset.class_names == expected_names
            actual_labels = [expected_names[class_id] for class_id in sample.class_ids]
            assert actual_labels == [label for label in image.labels if label in expected_names]
    sample = DIRECTORY_FORMATS[data](tmp_path, classes).read_splits()[0][0]
    assert sample.class_ids is None and sample.class_names == ()


@pytest.mark.parametrize("data", DIRECTORY_FORMATS)
def test_labels_are_read_for_images_in_another_directory(data, tmp_path):
    root = write_flat_dataset(data, tmp_path / "set", TRAIN[1:])
    (tmp_path / "moved").mkdir()
    image_paths = [(root / "images" / name).rename(tmp_path / "moved" / name) for name in NAMES[1:]]
    samples, problems = read_label_samples(root / "faces.csv" if data == "csv" else root, image_paths)
    assert [sample.path for sample in samples] == image_paths and problems == []
    assert_same_labels(samples, TRAIN[1:], data in ("coco", "cvat", "labelme", "label_studio"))


@pytest.mark.parametrize("expected_format", [*DIRECTORY_FORMATS, "wider_face"])
def test_error_of_the_wrong_format_names_the_right_one(expected_format, tmp_path):
    root = tmp_path / "set"
    write_flat_dataset(expected_format, root, TRAIN) if expected_format in DIRECTORY_FORMATS else write_wider(
        root, train={"a.jpg": ["1 2 30 40"]}
    )
    for name, reader in (DIRECTORY_FORMATS | {"wider_face": WiderFace, "retinaface": RetinaFace}).items():
        if name != expected_format:
            with pytest.raises(FacetrainError, match=f"use data={expected_format}"):
                reader(root).read_splits()


def test_an_image_stays_in_its_split_and_roboflows_copies_stay_together(tmp_path):
    copies = [image._replace(name=f"{image.name}.rf.{k:032x}.jpg") for image in MANY_IMAGES for k in range(3)]
    samples, _ = DIRECTORY_FORMATS["voc"](write_flat_dataset("voc", tmp_path, copies)).read_splits()
    held_out_names = [sample.name for sample in split_hold_out(samples)[1]]
    assert len(held_out_names) == 3 * len({name.partition(".rf.")[0] for name in held_out_names}) > 0
    assert [sample.name for sample in split_hold_out(samples[:90])[1]] == [
        name for name in held_out_names if name < samples[90].name
    ]


def test_test_images_are_never_trained_on(tmp_path):
    for split, items in (("train", TRAIN), ("test", VAL)):
        write_flat_dataset("voc", tmp_path / split, items)
    assert list(map(len, DIRECTORY_FORMATS["voc"](tmp_path).read_splits())) == [4, 3]
    write_flat_dataset("voc", tmp_path / "val", VAL[:2])
    assert list(map(len, DIRECTORY_FORMATS["voc"](tmp_path).read_splits())) == [4, 2]


@pytest.mark.parametrize("data", ["coco", "yolo", "voc", "cvat", "csv"])
def test_invalid_boxes_and_images_are_reported_and_the_root_is_unchanged(data, tmp_path):
    boxes = np.array(
        [[5, 5, 5, 30], [20, 5, 15, 30], [5, 5, 6, 6], [500, 5, 530, 30], [np.nan, 5, 30, 30], [5, 5, 40, 40]]
    )
    odd = label_files.LabeledImage("odd.jpg", boxes, np.full((6, 5, 2), np.nan), ["mask"] * 6)
    root = write_flat_dataset(data, tmp_path / "set", [*MANY_IMAGES, odd])
    (root / "images/001.jpg").write_bytes(b"")
    (root / "images/002.jpg").write_bytes((root / "images/003.jpg").read_bytes()[:2000])
    (root / "images/004.jpg").rename(root / "images/stray.jpg")
    before = read_directory_contents(root)
    problems = DatasetSplits.load(parse_config(compose_config([f"data={data}", f"data.root={root}"]))).problems
    locations = {
        re.match(r".*\.(txt:\d+|csv:\d+|xml:\d+|json: annotations\[\d+\])", line)[0]
        for line in problems
        if "odd.jpg" in line
    }
    unlabeled_names = [] if data == "yolo" else ["stray.jpg"]  # YOLO defines such an image as background
    assert len(locations) == 5 and len(problems) == 8 + len(unlabeled_names)
    assert all(name in "".join(problems) for name in ("001.jpg", "002.jpg", "004", *unlabeled_names))
    assert read_directory_contents(root) == before


@pytest.mark.parametrize(
    ("data", "file", "old", "new", "location"),
    [
        ("yolo", "labels/v1.2.txt", "0 0.", "0 0,", "v1.2.txt:1"),
        ("voc", "annotations/v1.2.xml", "<xmin>", "<xmin>x", "v1.2.xml:8"),
        ("voc", "annotations/v1.2.xml", "</annotation>", "", "v1.2.xml:"),
        ("cvat", "annotations.xml", f'xtl="{TRAIN[3].boxes[0, 0]}"', "", "annotations.xml:"),
        ("coco", "annotations/instances_default.json", f"   {TRAIN[3].boxes[0, 0]},", "", "annotations["),
        ("labelme", "images/v1.2.json", '"points": [', '"points": [[1],', "v1.2.json: shapes[0]"),
        ("labelme", "images/v1.2.json", "{", "", "v1.2.json is not valid JSON"),
        ("csv", "faces.csv", f",{TRAIN[3].boxes[0, 0]},", ",,", "faces.csv:"),
        ("label_studio", "project-1.json", f": {TRAIN[3].boxes[0, 0] / 160 * 100}", ": null", "json: tasks[3]"),
    ],
)
def test_an_image_with_a_label_that_cannot_be_read_is_not_learned_as_background(
    data, file, old, new, location, tmp_path
):
    path = write_flat_dataset(data, tmp_path, TRAIN) / file
    write_text(path, path.read_text().replace(old, new, 1))
    dataset = DIRECTORY_FORMATS[data](tmp_path)
    assert [sample.path.name for sample in dataset.read_splits()[0]] == NAMES[:3]
    (problem,) = dataset.problems
    assert location in problem


@pytest.mark.parametrize("data", ["coco", "voc", "cvat"])
@pytest.mark.parametrize("name", NAMES[1:3])
def test_labels_from_before_an_exif_rotation_are_reported(data, name, tmp_path):
    path, exif = write_flat_dataset(data, tmp_path, TRAIN) / "images" / name, Image.Exif()
    exif[0x0112] = 6
    Image.open(path).copy().save(path, exif=exif)
    samples, (problem,) = filter_valid_samples(DIRECTORY_FORMATS[data](tmp_path).read_splits()[0])
    assert "data.label_orientation=stored" in problem
    assert (
        len(samples) == 3 and "EXIF" in problem and read_image_size(path) == read_image(path).shape[1::-1] == (96, 160)
    )


def test_two_images_for_one_label_file_are_reported(tmp_path):
    write_flat_dataset("yolo", tmp_path, TRAIN)
    label_files.write_images(tmp_path / "images", [TRAIN[3]._replace(name="v1.2.png")])
    dataset = DIRECTORY_FORMATS["yolo"](tmp_path)
    assert len(dataset.read_splits()[0]) == 3 and "both match" in dataset.problems[0]


def test_a_second_copy_of_the_labels_in_another_format_is_skipped(tmp_path):
    write_flat_dataset("yolo", tmp_path, TRAIN)
    write_text(tmp_path / "labels2" / "v1.2.txt", "Human face 10 10 50 50\n")
    assert_same_labels(DIRECTORY_FORMATS["yolo"](tmp_path).read_splits()[0], TRAIN)


def test_points_that_start_with_the_persons_left_eye_are_put_in_order(tmp_path):
    write_flat_dataset("coco", tmp_path, [image._replace(points=image.points[:, [1, 0, 2, 4, 3]]) for image in TRAIN])
    assert_same_labels(DIRECTORY_FORMATS["coco"](tmp_path).read_splits()[0], TRAIN, points=True)


def test_crowds_and_difficult_faces_are_ignored(tmp_path):
    xml = write_flat_dataset("voc", tmp_path / "voc", TRAIN) / "annotations/v1.2.xml"
    write_text(xml, xml.read_text().replace("<difficult>0", "<difficult>1", 1))
    path = write_flat_dataset("coco", tmp_path / "coco", TRAIN) / "annotations/instances_default.json"
    content = json.loads(path.read_text())
    next(entry for entry in content["annotations"] if entry["image_id"] == 3)["iscrowd"] = 1
    write_text(path, json.dumps(content))
    for data in ("voc", "coco"):
        assert np.flatnonzero(DIRECTORY_FORMATS[data](tmp_path / data).read_splits()[0][3].ignore).tolist() == [0]


def test_cvats_tracks_and_rotated_boxes(tmp_path):
    label_files.write_images(tmp_path / "images", create_images([f"frame_00000{i}.PNG" for i in range(3)]))
    box = '<box frame="{}" outside="{}" xtl="10" ytl="20" xbr="50" ybr="40" rotation="{}"/>'
    track = box.format(0, 0, 0) + box.format(1, 0, 90) + box.format(2, 1, 0)
    write_text(tmp_path / "annotations.xml", f'<annotations><track id="0" label="face">{track}</track></annotations>')
    boxes = [sample.boxes.round(3).tolist() for sample in DIRECTORY_FORMATS["cvat"](tmp_path).read_splits()[0]]
    assert boxes == [[[10, 20, 50, 40]], [[20, 10, 40, 50]], []]


@pytest.mark.parametrize(
    ("data", "file", "text"),
    [
        ("coco", "a.json", "[" * 100_000),
        ("cvat", "a.xml", "<annotations>" + "<a>" * 100_000),
        ("voc", "0.xml", "<annotation>" + "<a>" * 100_000),
        ("yolo", "data.yaml", "- " * 5000),
        ("label_studio", "a.json", "[" * 100_000),
    ],
    ids=lambda value: value[:8],
)
def test_a_file_past_the_limits_is_rejected(data, file, text, tmp_path):
    label_files.write_images(tmp_path, TRAIN)
    write_text(tmp_path / file, text)
    with pytest.raises(FacetrainError, match="nested past the limit"):
        DIRECTORY_FORMATS[data](tmp_path).read_splits()
    with (tmp_path / file).open("wb") as sparse:
        sparse.truncate(file_io.MAX_TEXT_BYTES + 1)
    with pytest.raises(FacetrainError, match="over the limit"):
        DIRECTORY_FORMATS[data](tmp_path).read_splits()


def test_a_label_file_cannot_select_a_file_outside_the_root(tmp_path):
    write_text(tmp_path / "secret.txt", "hidden")
    label_files.write_images(tmp_path, TRAIN[:1])
    path = write_flat_dataset("voc", tmp_path / "set", TRAIN[1:]) / "annotations/v1.2.xml"
    entity = f'<!DOCTYPE annotation [<!ENTITY x SYSTEM "file://{tmp_path}/secret.txt">]><annotation>'
    write_text(path, path.read_text().replace("<annotation>", entity).replace("mask", "&x;"))
    label_files.write_coco(tmp_path / "set/a.json", TRAIN[:2], prefix="../")
    voc, coco = (DIRECTORY_FORMATS[data](tmp_path / "set") for data in ("voc", "coco"))
    assert len(voc.read_splits()[0]) == 3 and "hidden" not in str(voc.notes)
    assert [sample.name for sample in coco.read_splits()[0]] == [f"images/{NAMES[1]}"]


def test_sets_are_mixed_by_weight_and_bring_no_validation_image_into_training(tmp_path):
    write_flat_dataset("voc", tmp_path / "own", MANY_IMAGES)
    write_flat_dataset("yolo", tmp_path / "more (1), é", TRAIN)
    mix = ["mix.a.data=yolo", "mix.a.root=more (1), é", "mix.a.weight=0.5", "mix.b.data=voc", "mix.b.root=own"]
    data = DatasetSplits.load(
        parse_config(compose_config(["data=voc", "data.root=own", "augment.face_count_exponent=0", *mix]))
    )
    main_count = len(MANY_IMAGES) - len(data.benchmark.samples)
    assert sum(sample.weight for sample in data.train if "more" in str(sample.path)) == pytest.approx(0.5 * main_count)
    assert len(data.train) == 2 * main_count + len(TRAIN)


def test_training_fractions_are_nested_and_do_not_change_validation(tmp_path):
    def load(*overrides):
        data = DatasetSplits.load(parse_config(compose_config(["data=voc", "data.root=own", *overrides])))
        return {sample.name for sample in data.train}, [sample.name for sample in data.benchmark.samples]

    write_flat_dataset("voc", tmp_path / "own", MANY_IMAGES)
    trains, vals = zip(load("train_share=1e-9"), load("train_share=0.5", "seed=1"), load(), strict=True)
    assert trains[0] < trains[1] < trains[2] and vals[0] == vals[1] == vals[2]
    assert [len(train) for train in trains[:2]] == [1, (len(trains[2]) + 1) // 2]
    for value in ("0", "25", "half", "null"):
        with pytest.raises(FacetrainError, match="train_share"):
            load(f"train_share={value}")


def test_inspect_counts_and_draws(tmp_path, command):
    root = write_flat_dataset("voc", tmp_path / "set", MANY_IMAGES)
    (root / "images/001.jpg").write_bytes(b"")
    printed = command("inspect", "data=voc", f"data.root={root}", "model=kestrel").out
    inspection = json.loads(Path("output/inspect/inspection.json").read_text())
    assert inspection["splits"]["train"]["faces"] + inspection["splits"]["held out"]["faces"] in (
        sum(len(image.boxes) for image in MANY_IMAGES) - skipped_count
        for skipped_count in (0, len(MANY_IMAGES[1].boxes))
    )
    assert (
        inspection["reachable"] == 1
        and "001.jpg" in printed
        and 20 <= inspection["splits"]["train"]["sizes"]["50"] <= 35
    )
    assert read_image(Path("output/inspect/samples.jpg")).shape == (4 * 260, 6 * 260, 3)
    command("inspect", "data=voc", f"data.root={root}", "model=blazeface", "model.priors.sizes=[[64],[128]]")
    assert json.loads(Path("output/inspect/inspection.json").read_text())["reachable"] == 0
