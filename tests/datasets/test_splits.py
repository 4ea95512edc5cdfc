"""Which split each image of a user's data set is in, and that no image is in two."""

import shutil
import zlib
from pathlib import Path

import numpy as np
import pytest
import yaml
from support import label_files
from support.label_files import create_images, write_flat_dataset, write_text

from facetrain import FacetrainError
from facetrain.configuration.compose import compose_config
from facetrain.configuration.schema import parse_config
from facetrain.core.sample import Sample
from facetrain.datasets.base import split_hold_out
from facetrain.datasets.duplicates import find_duplicate_groups
from facetrain.datasets.formats.coco import Coco
from facetrain.datasets.formats.cvat import Cvat
from facetrain.datasets.formats.voc import Voc
from facetrain.datasets.formats.yolo import Yolo
from facetrain.storage.run_directory import RunDirectory
from facetrain.training.splits import DatasetSplits

IMAGES = create_images([f"{index:02}.jpg" for index in range(41)])[1:]
NAMES = [image.name for image in IMAGES]


def write_yolo_directories(root, **images_by_directory):
    for directory, items in images_by_directory.items():
        label_files.write_images(root / "images" / directory, items)
        label_files.write_yolo(root / "labels" / directory, items)
    return root


def get_names(samples):
    return None if samples is None else [sample.name for sample in samples]


def get_split_names(dataset):
    return tuple(map(get_names, dataset.read_splits()))


def load_run_data(data, root, *overrides):
    return DatasetSplits.load(parse_config(compose_config([f"data={data}", f"data.root={root}", *overrides])))


def create_run_directory(held_out_names=None):
    """The files of a run that 0.3.1 began, as far as the split depends on them."""
    write_text(Path("run/config.yaml"), "")
    write_text(Path("run/last.ckpt"), "")
    if held_out_names:
        write_text(Path("run/val.txt"), "".join(f"{name}\n" for name in held_out_names))
    return "run_dir=run"


@pytest.mark.parametrize(
    ("config_name", "config"),
    [
        ("data.yaml", {"path": "images", "train": "a", "val": "b"}),
        ("data.yaml", {"path": "{root}", "train": "images/a", "validation": ["./images/b/"]}),
        ("data.yaml", {"path": "../datasets/faces", "train": "images/a", "val": "images/b"}),
        ("data.yaml", {"path": "/content/drive/faces/images", "train": "a", "val": "b"}),
        ("data.yaml", {"train": "{root}/images/a", "val": "{root}/images/b"}),
        ("data.yaml", {"train": "D:\\faces\\Images\\a", "val": "D:\\faces\\Images\\b"}),
        ("data.yaml", {"train": "../set/images/a", "val": "../set/images/b", "test": "../test/images"}),
        ("data.yaml", {"train": "set/images/a", "val": "set/images/b"}),
        ("data.yaml", {"train": "images", "val": "images/b"}),
        ("configs/faces.yml", {"path": "..", "train": "images/a", "val": "images/b"}),
        ("data.yaml", {"train": "lists/fold_a.txt", "val": "lists/fold_b.txt"}),
        ("data.yaml", {"train": "images/a", "val": "absolute.txt"}),
    ],
    ids=str,
)
def test_data_yaml_defines_the_splits(config_name, config, tmp_path):
    root = write_yolo_directories(tmp_path / "set", a=IMAGES[:3], b=IMAGES[1:3])
    expected = [f"images/a/{name}" for name in NAMES[:3]], [f"images/b/{name}" for name in NAMES[1:3]]
    for fold, names in zip("ab", expected, strict=True):
        write_text(root / f"lists/fold_{fold}.txt", "".join(f"./../{name}\n" for name in names))
    write_text(root / "absolute.txt", "".join(f"/another/machine/{name}\n" for name in expected[1]))
    write_text(root / config_name, yaml.safe_dump(config | {"names": ["mask", "bare"]}).replace("{root}", str(root)))
    dataset = Yolo(root)
    assert get_split_names(dataset) == expected and dataset.problems == []


def test_autosplit_lists_define_the_splits_without_data_yaml(tmp_path):
    write_yolo_directories(tmp_path, a=IMAGES[:4])
    for split, names in (("train", NAMES[:2]), ("val", [NAMES[2], "absent.jpg"]), ("test", NAMES[3:4])):
        write_text(tmp_path / f"autosplit_{split}.txt", "".join(f"./images/a/{name}\n" for name in names))
    dataset = Yolo(tmp_path)
    assert [len(dataset.select_split(name)) for name in ("train", "val", "test", "all")] == [2, 1, 1, 4]
    (problem,) = dataset.problems
    assert "autosplit_val.txt:2" in problem


def test_images_that_data_yaml_omits_are_not_used(tmp_path):
    write_yolo_directories(tmp_path, a=IMAGES[:2], b=IMAGES[2:3], rejected=IMAGES[3:4], val=IMAGES[4:5])
    write_text(tmp_path / "data.yaml", "train: images/a\nval: images/b\nnc: 2\n")
    dataset = Yolo(tmp_path)
    assert list(map(len, dataset.read_splits())) == [2, 1] and "2 images" in dataset.notes[-1]


def test_each_data_yaml_under_the_root_defines_its_own_images(tmp_path):
    for directory in ("first", "second"):
        write_yolo_directories(tmp_path / directory, a=IMAGES[:2], b=IMAGES[2:3])
        write_text(tmp_path / directory / "data.yaml", "train: images/a\nval: images/b\nnc: 2\n")
    write_yolo_directories(tmp_path / "third", a=IMAGES[:1])
    assert list(map(len, Yolo(tmp_path).read_splits())) == [5, 2]


@pytest.mark.parametrize("entry", ["images/misspelled", "../outside/images"])
def test_unresolved_val_entry_is_an_error_that_names_data_yaml(entry, tmp_path):
    root = write_yolo_directories(tmp_path / "set", a=IMAGES[:2], b=IMAGES[2:3])
    write_yolo_directories(tmp_path / "outside", c=IMAGES[:1])
    write_text(root / "data.yaml", f"train: images/a\nval: {entry}\nnc: 2\n")
    with pytest.raises(FacetrainError, match=f"data.yaml: the val entry '{entry}'"):
        Yolo(root).read_splits()


def test_roboflow_export_without_validation_images_is_read(tmp_path):
    write_flat_dataset("yolo", tmp_path / "set/train", IMAGES[:2])
    write_text(
        tmp_path / "set/data.yaml", "train: ../train/images\nval: ../valid/images\ntest: ../test/images\nnc: 2\n"
    )
    assert get_split_names(Yolo(tmp_path / "set")) == ([f"train/images/{name}" for name in NAMES[:2]], None)


def test_voc_uses_the_main_image_sets_and_no_masks(tmp_path):
    label_files.write_images(tmp_path / "JPEGImages", IMAGES[:5])
    label_files.write_voc(tmp_path / "Annotations", IMAGES[:5])
    for directory in ("SegmentationClass", "SegmentationObject"):
        label_files.write_images(tmp_path / directory, [p._replace(name=p.name[:-3] + "png") for p in IMAGES[:5]])
    lists = {"Main/trainval": "01 02 03", "Main/val": "03", "Main/test": "04", "Segmentation/val": "01"}
    for name, stems in lists.items():
        write_text(tmp_path / f"ImageSets/{name}.txt", stems.replace(" ", "\n"))
    dataset = Voc(tmp_path)
    assert get_split_names(dataset) == (["JPEGImages/01.jpg", "JPEGImages/02.jpg"], ["JPEGImages/03.jpg"])
    assert get_names(dataset.select_split("test")) == ["JPEGImages/04.jpg"] and dataset.problems == []


@pytest.mark.parametrize("data", ["voc", "coco", "cvat"])
@pytest.mark.parametrize(
    ("first", "second", "is_split"),
    [
        ("office", "driving_test", False),
        ("train_station", "val_thorens", False),
        ("WIDER_train", "WIDER_val", True),
        ("train2017", "val2017", True),
        ("office", "Validation set", True),
    ],
)
def test_a_name_denotes_a_split_only_if_it_means_nothing_else(data, first, second, is_split, tmp_path):
    subsets = {first: IMAGES[:3], second: IMAGES[3:5]}
    for name, items in subsets.items():
        label_files.write_images(tmp_path / (name if data == "voc" else "images"), items)
        if data == "voc":
            label_files.write_voc(tmp_path / name, items)
        elif data == "coco":
            label_files.write_coco(tmp_path / f"instances_{name}.json", items)
    if data == "cvat":
        label_files.write_cvat(tmp_path / "annotations.xml", subsets)
    dataset = {"voc": Voc, "coco": Coco, "cvat": Cvat}[data](tmp_path)
    train, val = dataset.read_splits()
    assert (len(train), val and len(val)) == ((3, 2) if is_split else (5, None))
    assert (second in dataset.notes[-1]) != is_split


def test_yolo_image_without_a_label_file_is_background(tmp_path):
    write_yolo_directories(tmp_path, train=IMAGES[:2], val=IMAGES[2:3])
    for directory in ("images/train/empty", "images/val", "images/test", "output/inspect"):
        label_files.write_images(tmp_path / directory, IMAGES[9:10])
    dataset = Yolo(tmp_path)
    train, val = dataset.read_splits()
    assert [(len(samples), len(samples[-1].boxes)) for samples in (train, val)] == [(3, 0), (2, 0)]
    assert len(dataset.problems) == 2 and "images/test" in dataset.problems[0] and "inspect" in dataset.problems[1]


@pytest.mark.parametrize(("directory", "labeled_count"), [("train", 1), ("val", 0)])
def test_yolo_split_with_almost_no_label_files_is_an_error(directory, labeled_count, tmp_path):
    write_yolo_directories(tmp_path, **{"train": IMAGES[:5], "val": IMAGES[:5], directory: IMAGES[:labeled_count]})
    label_files.write_images(tmp_path / "images" / directory, IMAGES[:20])
    with pytest.raises(FacetrainError, match=f"labels were not found for {20 - labeled_count} of the 20 {directory}"):
        Yolo(tmp_path).read_splits()


def test_a_run_under_the_root_does_not_define_a_split(tmp_path):
    write_flat_dataset("voc", tmp_path, IMAGES[:3])
    create_run_directory(["images/01.jpg"])
    write_text(Path("run/.lock"), "")
    assert Voc(tmp_path).read_splits()[1] is None


def test_only_files_with_equal_content_are_duplicates(tmp_path):
    contents = [b"a" + bytes(9000), b"b" + bytes(9000), b"", b"a" + bytes(9000), b"", b"c"]
    paths = [tmp_path / str(index) for index in range(len(contents) + 1)]
    for path, content in zip(paths, contents, strict=False):
        path.write_bytes(content)
    samples = [Sample(path.name, path, *[np.zeros(0)] * 3) for path in paths]
    assert find_duplicate_groups(samples) == [[0, 3]]


@pytest.fixture
def duplicated_root(tmp_path):
    root = write_flat_dataset("voc", tmp_path / "set", IMAGES)
    for path in [*root.glob("*/*")]:
        shutil.copy(path, path.with_stem(f"{path.stem} (1)"))
    return root


def test_copies_follow_their_original_in_the_hold_out_split(duplicated_root):
    samples, _ = Voc(duplicated_root).read_splits()
    originals = get_names(split_hold_out([sample for sample in samples if "(1)" not in sample.name])[1])
    assert set(get_names(split_hold_out(samples)[1])) == {
        *originals,
        *(name.replace(".", " (1).") for name in originals),
    }


def test_copies_of_validation_and_test_images_are_not_trained_on(tmp_path):
    for directory, items in (("set/train", IMAGES[:4]), ("set/val", IMAGES[:1]), ("set/test", IMAGES[1:2])):
        write_flat_dataset("voc", tmp_path / directory, items)
    write_flat_dataset("voc", tmp_path / "more", [IMAGES[0], IMAGES[5]])
    data = load_run_data("voc", "set", "mix.a.data=voc", "mix.a.root=more")
    assert [sample.path.name for sample in data.train] == [NAMES[2], NAMES[3], NAMES[5]]
    assert len(data.problems) == 3 and all("identical" in problem for problem in data.problems)


def test_resumed_run_keeps_its_held_out_images(duplicated_root):
    first = load_run_data("voc", duplicated_root)
    write_text(Path("run/config.yaml"), "")
    first.write_report(RunDirectory(Path("run")))
    held_out = first.benchmark.samples[0].path
    shutil.copy(held_out, held_out.with_name("x.jpg"))  # a shorter name, which would decide the split of a new run
    shutil.copy(first.benchmark.samples[0].source, duplicated_root / "annotations/x.xml")
    resumed = load_run_data("voc", duplicated_root, "run_dir=run")
    assert get_names(resumed.benchmark.samples) == get_names(first.benchmark.samples)
    assert get_names(resumed.train) == get_names(first.train)


def test_run_of_0_3_1_resumes_on_its_held_out_images(duplicated_root):
    names = sorted(f"images/{path.name}" for path in duplicated_root.glob("images/*"))
    held_out = [name for name in names if zlib.crc32(Path(name).name.encode()) < 0.1 * 2**32]
    override = create_run_directory(held_out)
    for _ in range(2):
        data = load_run_data("voc", duplicated_root, override)
        data.write_report(RunDirectory(Path("run")))
        assert get_names(data.benchmark.samples) == held_out
        assert get_names(data.train) == [name for name in names if name not in held_out]


def test_run_of_0_3_1_resumes_on_the_directories_that_it_took_for_splits(tmp_path):
    root = write_yolo_directories(tmp_path / "set", office=IMAGES[:3], val_thorens=IMAGES[3:5])
    label_files.write_images(root / "images/office", IMAGES[5:6])
    data = load_run_data("yolo", root, create_run_directory())
    assert get_names(data.train) == [f"images/office/{name}" for name in NAMES[:3]]
    assert get_names(data.benchmark.samples) == [f"images/val_thorens/{name}" for name in NAMES[3:5]]
