"""A run's weights are scored on images that the run did not train on."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import yaml
from support import label_files
from support.helpers import read_metrics, write_wider

from facetrain.core.file_io import write_file
from facetrain.core.image_io import write_image
from facetrain.datasets.base import split_hold_out
from facetrain.datasets.formats.voc import Voc
from facetrain.evaluation.benchmarks.registry import Selection, open_benchmark, open_splits
from facetrain.evaluation.run_lookup import read_training_history
from facetrain.evaluation.training_history import write_training_images
from facetrain.storage import model_zoo

NAMES = [f"{index:02}.png" for index in range(24)]
HELD_OUT = ["01.png", "02.png", "03.png"]  # not what the hash of the names gives
ORIGIN = {"model": "kestrel", "training_images": len(NAMES) - len(HELD_OUT), "seed": 0}


def write_voc(directory, names, seed=0):
    """Every image has faces, and content of its own."""
    label_files.write_voc(Path(directory), label_files.create_images(["", *names])[1:])
    for name in names:
        color = np.random.default_rng([seed, *name.encode()]).integers(0, 256, 3, np.uint8)
        write_image(Path(directory, name), np.tile(color, (label_files.HEIGHT, label_files.WIDTH, 1)))
    return Path(directory)


def write_run(directory, root, held_out=(), target="voc.Voc", **settings):
    """The files that version 0.3.1 left in a run directory, as far as scoring reads them."""
    data = {"_target_": f"facetrain.datasets.{target}", "root": str(Path(root).absolute()), "download": False}
    config = {
        "data": data,
        "benchmark": {"_target_": "facetrain.evaluation.CocoBenchmark"},
        "init": None,
    }
    write_file(Path(directory, "config.yaml"), yaml.safe_dump(config | settings))
    write_file(Path(directory, "metrics.json"), json.dumps({"protocol": {"origin": ORIGIN}}))
    shutil.copy(model_zoo.DIRECTORY / "kestrel/model.onnx", directory)
    if held_out:
        write_file(Path(directory, "val.txt"), "".join(f"{name}\n" for name in held_out))
    return Path(directory)


def list_scored_images(weights, root, split=None, origin=ORIGIN):
    selection = Selection(split, read_training_history(Path(weights), origin))
    return [sample.path.name for sample in open_benchmark("voc", Path(root), True, selection).samples]


@pytest.fixture(params=["without list of training images", "with list of training images"])
def run_directory(request):
    directory = write_run("output/mine", write_voc("set", NAMES), HELD_OUT)
    if request.param.startswith("with "):
        write_training_images([s for s in Voc("set").select_split("all") if s.name not in HELD_OUT], directory)
    return directory


@pytest.mark.parametrize("weights", ["output/mine/best.ckpt", "output/mine/exports/a.onnx", "elsewhere.onnx"])
def test_every_file_of_a_run_gets_the_held_out_images(weights, run_directory):
    assert list_scored_images(weights, "set") == HELD_OUT


def test_split_overrides_the_default(run_directory):
    training_names = [name for name in NAMES if name not in HELD_OUT]
    for split, expected in (("val", HELD_OUT), ("train", training_names), ("all", NAMES)):
        assert list_scored_images(run_directory, "set", split) == expected


@pytest.mark.parametrize("transfer", [shutil.move, shutil.copytree])
def test_moved_or_copied_set_is_recognized(transfer, run_directory):
    transfer("set", "other")
    assert list_scored_images(run_directory, "other") == HELD_OUT


def test_other_set_with_the_same_names_is_scored_in_full_except_for_copies(run_directory):
    write_voc("other", NAMES, seed=1)
    shutil.copy("set/10.png", "other/20.png")
    assert list_scored_images(run_directory, "other") == [name for name in NAMES if name != "20.png"]


def test_held_out_copy_of_a_training_image_is_excluded(run_directory):
    shutil.copy("set/10.png", "set/01.png")
    assert list_scored_images(run_directory, "set") == HELD_OUT[1:]


def test_training_image_moved_to_validation_later_is_excluded():
    write_voc("set/train", NAMES[:5]), write_voc("set/val", NAMES[5:7])
    write_training_images(Voc("set").select_split("train"), write_run("run", "set"))
    for path in list(Path("set/train").glob("00.*")):
        shutil.move(path, "set/val")
    assert list_scored_images("run", "set") == NAMES[5:7]


def test_run_of_0_3_1_is_read_with_the_split_rules_of_that_version():
    write_voc("set/street", NAMES[:5]), write_voc("set/val_thorens", NAMES[5:7])  # a validation split then, and not now
    assert list_scored_images(write_run("run", "set"), "set") == NAMES[5:7]


def test_forced_hold_out_leaves_the_validation_split_the_default():
    write_voc("set/train", NAMES[:5]), write_voc("set/val", NAMES[5:7])
    assert list_scored_images(write_run("run", "set", ["train/01.png"], hold_out=True), "set") == NAMES[5:7]


def test_images_of_the_starting_run_and_of_mixed_sets_count_as_trained(run_directory, run_failing_command):
    mixed = {
        "_target_": "facetrain.datasets.Voc",
        "root": str(write_voc("mixed", NAMES[:3], seed=2).absolute()),
    }
    settings = {"init": str(run_directory.absolute()), "mix": {"extra": {"data": mixed}}}
    write_run("tuned", write_voc("second", NAMES[:3], seed=1), NAMES[:1], **settings)
    assert list_scored_images("tuned", "set") == HELD_OUT
    assert "trained on all 3 images" in run_failing_command("eval", "-w", "tuned", "-e", "voc", "-d", "mixed")


def test_file_without_a_run_is_traced_by_its_number_of_training_images():
    train, val = split_hold_out(Voc(write_voc("set", NAMES)).select_split("all"))
    assert list_scored_images("a.onnx", "set", origin={"training_images": len(train)}) == [s.name for s in val]
    assert list_scored_images("a.onnx", "set", origin={"training_images": len(train) - 1}) == NAMES


def test_official_wider_validation_stays_complete_despite_a_copy_in_its_training_split():
    names = {"train": "0--Parade/0_Parade_1.jpg", "val": "0--Parade/0_Parade_2.jpg"}
    root = write_wider(Path("set"), **{split: {name: ["1 1 20 20"]} for split, name in names.items()})
    shutil.copy(root / "WIDER_train/images" / names["train"], root / "WIDER_val/images" / names["val"])
    history = read_training_history(write_run("run", root, target="wider.WiderFace"), ORIGIN)
    assert len(open_benchmark("widerface", root, True, Selection(history=history)).samples) == 1


def test_export_calibrates_on_training_images_and_scores_on_held_out_ones(run_directory):
    train, benchmark = open_splits("voc", Path("set"), read_training_history(run_directory, ORIGIN))
    assert [sample.name for sample in benchmark.samples] == HELD_OUT
    assert sorted([sample.name for sample in train] + HELD_OUT) == NAMES


def test_eval_rescores_its_predictions_on_the_same_images(command, skip_plots):
    write_run("run", write_voc("set", NAMES), HELD_OUT)
    assert "held out" in command("eval", "-w", "run", "-e", "voc", "-d", "set", "-f", "model").out
    command("eval", "--predictions", "model/predictions.json", "-e", "voc", "-d", "set", "-f", "files")
    assert read_metrics("model")["images"] == read_metrics("files")["images"] == len(HELD_OUT)
    printed = command("eval", "-w", "run", "-e", "voc", "-d", "set", "--split", "all", "--size", "64").out
    assert "24 images" in printed and "21 of these images were trained on" in printed


def test_benchmark_scores_all_models_on_the_held_out_images(command):
    write_wider(Path("set"), train={f"e/{name}": ["1 1 20 20"] for name in NAMES[:6]})
    write_run("run", "set", ["e/01.png", "e/02.png"], target="wider.WiderFace")
    assert "on 2 images" in command("benchmark", "kestrel", "run", "-d", "set", "--sizes", "64", "--rounds", "1").out


@pytest.mark.parametrize("mode", ["widerface", "fddb"])
def test_eval_downloads_for_a_given_directory_only_on_request(mode, mirror, run_failing_command, command):
    Path("empty").mkdir()
    arguments = "eval", "-e", mode, "--predictions", "none"
    assert "downloading is off" in run_failing_command(*arguments, "-d", "empty")
    assert "downloading is off" in run_failing_command(*arguments, "-o", "data.download=false")
    assert mirror.requested_names == []
    command(*arguments, "-d", "empty", "-o", "data.download=true", status=1)
    assert mirror.requested_names
