"""The cache and the worker processes of large data sets, against a plain read."""

import multiprocessing
import os
import time
from dataclasses import fields

import numpy as np
import pytest
from support import label_files
from support.helpers import write_wider
from support.label_files import create_images, write_flat_dataset, write_text

from facetrain.core.sample import Sample
from facetrain.datasets.formats.registry import DIRECTORY_FORMATS
from facetrain.datasets.formats.retinaface import RetinaFace
from facetrain.datasets.formats.yolo import Yolo
from facetrain.datasets.public.wider import WiderFace

IMAGES = create_images([f"{index}.jpg" for index in range(5)])
ROW = "1 0.5 0.5 0.5 0.5\n"


@pytest.fixture(autouse=True)
def cache_every_dataset(cache, monkeypatch):
    monkeypatch.setattr("facetrain.datasets.cache.MIN_FILE_COUNT", 0)
    monkeypatch.setattr("facetrain.datasets.cache.MIN_FILE_AGE_NS", 0)


def describe_dataset(dataset):
    """Return everything that reading `dataset` gives, in a form that `assert_equal` compares."""
    samples = [sample for split in dataset.read_splits() for sample in split or ()]
    names = ("problems", "notes", "image_ids", "category_ids", "class_names")
    values = [[getattr(sample, field.name) for field in fields(Sample)] for sample in samples]
    types = [[getattr(value, "dtype", type(value)) for value in row] for row in values]
    return values, types, [getattr(dataset, name, None) for name in names]


@pytest.mark.parametrize("data", ["coco", "yolo", "label_studio", "wider_face", "retinaface"])
def test_second_read_is_identical_and_opens_no_label_or_image(data, tmp_path, monkeypatch):
    root, options = tmp_path / "set", {}
    if data in DIRECTORY_FORMATS:
        reader, options = DIRECTORY_FORMATS[data], {"multi_class": True}
        write_flat_dataset(data, root, IMAGES)
        label_files.write_yolo(root / "labels", IMAGES[:2], "polygon")
        write_text(root / "images/3.jpg", "not an image")
    else:
        reader = WiderFace if data == "wider_face" else RetinaFace
        write_wider(root, train={"a.jpg": ["1 2 30 40 2 0 0 1 0 0"], "b.jpg": []})
        write_text(root / "train/label.txt", "# a.jpg\n1 2 30 40" + " 5 6 0" * 5 + "\n# b.jpg\n")
    expected = describe_dataset(reader(root, **options))
    for module in ("core.file_io", "datasets.image_info"):
        monkeypatch.setattr(f"facetrain.{module}.io", None)
    np.testing.assert_equal(describe_dataset(reader(root, **options)), expected)


@pytest.mark.parametrize("change", ["edit", "add", "delete", "image", "class names", "option", "damaged cache"])
def test_any_change_gives_the_result_of_an_uncached_read(change, tmp_path, cache, monkeypatch):
    root, options = write_flat_dataset("yolo", tmp_path / "set", IMAGES), {"multi_class": True}
    write_text(label_path := root / "labels/1.txt", ROW)
    before, status = describe_dataset(Yolo(root, **options)), label_path.stat()
    (cache_path,) = cache.glob("labels/*.npz")
    time.sleep(0.02)  # the tick of the file system's clock, which MIN_FILE_AGE_NS covers in production
    if change == "edit":  # with the same size and modification time, as `rsync --inplace --times` may leave it
        write_text(label_path, ROW.replace("5", "4"))
        os.utime(label_path, ns=(status.st_atime_ns, status.st_mtime_ns))
    elif change == "add":
        write_text(root / "val.txt", "images/2.jpg")
    elif change == "delete":
        label_path.unlink()
    elif change == "image":
        write_text(root / "images/1.jpg", "not an image")
    elif change == "class names":
        write_text(root / "labels/classes.txt", "a\nb\n")
    elif change == "option":
        options["classes"] = "mask"
    else:
        cache_path.write_bytes(cache_path.read_bytes()[:-100])
    actual = describe_dataset(Yolo(root, **options))
    monkeypatch.setattr("facetrain.datasets.cache.MIN_FILE_COUNT", 1000)
    np.testing.assert_equal(actual, describe_dataset(Yolo(root, **options)))
    assert (repr(actual) == repr(before)) == (change == "damaged cache")


@pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
@pytest.mark.parametrize(
    ("data", "label_name"), [("voc", "annotations/1.xml"), ("labelme", "images/1.json"), ("yolo", "labels/1.txt")]
)
def test_worker_processes_give_the_result_of_one_process(data, label_name, tmp_path, monkeypatch):
    monkeypatch.setattr("facetrain.datasets.cache.MIN_FILE_COUNT", 1000)
    root = write_flat_dataset(data, tmp_path / "set", IMAGES)
    for name in (label_name, "images/3.jpg"):
        write_text(root / name, "invalid")
    expected = describe_dataset(DIRECTORY_FORMATS[data](root))
    for name, value in {"MIN_IMAGE_COUNT": 0, "CHUNK_LENGTH": 2, "get_cpu_count": lambda: 2}.items():
        monkeypatch.setattr(f"facetrain.datasets.process_pool.{name}", value)
    np.testing.assert_equal(describe_dataset(DIRECTORY_FORMATS[data](root)), expected)
    assert not [child for child in multiprocessing.active_children() if child.name.startswith("ForkProcess")]


def test_recently_changed_files_are_not_cached(tmp_path, cache, monkeypatch):
    monkeypatch.setattr("facetrain.datasets.cache.MIN_FILE_AGE_NS", 3600 * 10**9)
    Yolo(write_flat_dataset("yolo", tmp_path / "set", IMAGES)).read_splits()
    assert not cache.exists()


def test_unwritable_cache_is_skipped(tmp_path, cache):
    cache.write_text("a file in place of the directory")
    assert len(Yolo(write_flat_dataset("yolo", tmp_path / "set", IMAGES)).read_splits()[0]) == len(IMAGES)
