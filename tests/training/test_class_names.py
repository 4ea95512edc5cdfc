"""Training with `data.multi_class=true`."""

import signal
from pathlib import Path

import numpy as np
import pytest
import yaml
from support import label_files
from support.helpers import PORTRAIT, PORTRAIT_FACE, read_metrics
from support.training import call_at_step

import facetrain
from facetrain.configuration.compose import compose_config
from facetrain.configuration.schema import parse_config
from facetrain.core.image_io import read_image, write_image
from facetrain.core.image_ops import resize_image
from facetrain.models.checkpoints import load_weights
from facetrain.training.config_resolution import resolve_config
from facetrain.training.splits import DatasetSplits

OVERRIDES = ["augment.batches=[{side:96,images:6}]", "augment.crops_per_image=2", "validation.checks=1", "data=voc"]
SCALE = 0.16


def write_portraits(directory, class_names, image_count=40):
    """Write a VOC dataset with two faces per image. The lower half of the second one is blue."""
    portrait, box = resize_image(read_image(PORTRAIT), SCALE)[:, 10:70], PORTRAIT_FACE * SCALE - [10, 0] * 2
    left, top, right, bottom = box[0].astype(int)
    masked = portrait.copy()
    masked[(top + bottom) // 2 + 4 : bottom, left:right] = 90, 160, 230
    labels = []
    for index in range(image_count):
        image = np.full((label_files.HEIGHT, label_files.WIDTH, 3), index + len(class_names[0]), np.uint8)
        offsets = (index // 2, 80 + index // 2)[:: 1 if index % 2 else -1]
        for offset, face in zip(offsets, (portrait, masked), strict=True):
            image[:, offset : offset + 60] = face
        write_image(Path(directory, f"{index}.jpg"), image)
        boxes = np.vstack([box + [offset, 0] * 2 for offset in offsets])
        labels.append(label_files.LabeledImage(f"{index}.jpg", boxes, np.zeros((2, 5, 2)), class_names))
    label_files.write_voc(Path(directory), labels)


def load_splits(*overrides):
    return DatasetSplits.load(parse_config(compose_config(["data=voc", "data.root=main", *overrides])))


def get_class_ids(data, directory_name):
    return {tuple(sample.class_ids.tolist()) for sample in data.train if sample.path.parent.name == directory_name}


def test_a_single_class_model_learns_classes_across_a_resumption(
    command, run_failing_command, monkeypatch, skip_finalization
):
    write_portraits("main", ["bare", "mask"])
    write_portraits("other", ["bare", "scarf"])
    call_at_step(monkeypatch, 3, lambda: signal.raise_signal(signal.SIGTERM))
    overrides = "init=kestrel", *OVERRIDES, "data.root=main", "retention=0", "landmarks=false"
    command("train", *overrides, "data.multi_class=true", "steps=80", "run_dir=run", status=143)
    config = yaml.safe_load(Path("run/config.yaml").read_text())
    assert (config["class_names"], config["model"]["class_count"]) == (["bare", "mask"], 2)
    assert "['bare', 'scarf']" in run_failing_command("train", "resume=run", "data.root=other")
    command("train", "resume=run")

    detector = facetrain.load("run/best.ckpt")
    faces = detector("main/1.jpg")
    assert [detector.class_names[faces.class_ids[index]] for index in faces.boxes[:, 0].argsort()] == ["bare", "mask"]
    command("eval", "-w", "run/best.ckpt", "-e", "voc", "-d", "main")
    assert min(read_metrics("output/pred")["ap50_by_class"].values()) > 0.9

    command("train", *overrides, "init=run", "steps=1", "run_dir=single")
    weights = load_weights(Path("single/best.ckpt"))
    assert (weights.network.class_count, weights.spec.class_names) == (1, ())


def test_mixed_datasets_merge_their_classes_by_name():
    write_portraits("main", ["bare", "mask"], 10)
    write_portraits("more", ["Scarf", "MASK"], 4)
    overrides = "data.multi_class=true", "mix.more.data=voc", "mix.more.root=more"
    merged, unknown = load_splits(*overrides, "mix.more.multi_class=true"), load_splits(*overrides)
    assert merged.class_names == ("bare", "mask", "Scarf")
    assert (get_class_ids(merged, "main"), get_class_ids(merged, "more")) == ({(0, 1)}, {(2, 1)})
    assert (unknown.class_names, get_class_ids(unknown, "more")) == (("bare", "mask"), {(-1, -1)})
    assert get_class_ids(load_splits("data.multi_class=true", "class_names=[mask,bare]"), "main") == {(1, 0)}


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [("data.multi_class=true", 4), ("data.multi_class=false", 0.5), ("data.multi_class=true optim.roi_lr_scale=1", 1)],
)
def test_new_classes_raise_the_default_learning_rate_of_the_second_stage(overrides, expected):
    assert resolve_config(["init=kestrel", "data=voc", *overrides.split()])["optim"]["roi_lr_scale"] == expected


def test_one_class_is_rejected():
    write_portraits("main", ["face", "face"], 10)
    with pytest.raises(facetrain.FacetrainError, match=r"two or more classes.*\['face'\]"):
        load_splits("data.multi_class=true")
