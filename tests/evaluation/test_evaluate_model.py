"""`facetrain.evaluate_model`, and WIDER's test submission."""

import logging
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support.helpers import (
    PORTRAIT,
    PORTRAIT_FACE,
    compute_reference_iou,
    read_directory_contents,
    read_metrics,
    write_wider,
)

import facetrain
from facetrain import FacetrainError
from facetrain.core.file_io import write_file

SCALE = 4
TEST_NAMES = ["0--Parade/0_Parade_marchingband_1_5.jpg", "1--Handshaking/1_Handshaking_1.jpg"]


@pytest.fixture
def root():
    """A WIDER directory whose validation image and first test image are the portrait; the second is blank."""
    x1, y1, x2, y2 = PORTRAIT_FACE[0] // SCALE
    root = write_wider(Path("set"), val={"e/a.jpg": [f"{x1} {y1} {x2 - x1} {y2 - y1}"], "e/b.jpg": []})
    portrait, paths = Image.open(PORTRAIT).reduce(SCALE), [root / "WIDER_test/images" / name for name in TEST_NAMES]
    for image, path in zip([portrait, Image.new("RGB", (64, 64))], paths, strict=True):
        path.parent.mkdir(parents=True)
        image.save(path)
    shutil.copy(paths[0], root / "WIDER_val/images/e/a.jpg")
    write_file(root / "wider_face_split/wider_face_test_filelist.txt", "\r\n".join(TEST_NAMES))
    return root


def test_result_is_the_content_of_metrics_json_and_nothing_is_printed(root, capfd, skip_plots, monkeypatch):
    monkeypatch.setattr(logging.getLogger("facetrain"), "handlers", [])  # left by an earlier CLI test
    (root / "WIDER_val/images/e/b.jpg").write_bytes(b"")
    files = read_directory_contents(Path())
    record = facetrain.evaluate_model("kestrel", dataset_directory=root, runtime="onnxruntime")
    assert (record["ap_all"], record["unreadable"]) == (1, ["e/b.jpg"]) and read_directory_contents(Path()) == files
    assert "Landmark error is not computed: the labels of these images have no landmarks." in record["notes"]
    facetrain.evaluate_model("kestrel", dataset_directory=root, runtime="onnxruntime", output_directory="out")
    assert read_metrics("out") == record and capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"mode": "pascal"}, "mode must be one of"),
        ({"split": "dev"}, "split must be one of"),
        ({"report": True}, "needs an output_directory"),
        ({"recall_threshold": 50}, r"recall_threshold must be in \[0, 1\]"),
        ({"data_options": {"classes": ["a"]}}, "do not take data.classes"),
        ({"multi_scale": True}, "omit --weights, --size and --multi_scale"),
        ({"split": "test"}, "no public labels"),
        ({"predictions": None, "inference_options": {"nms": "a"}}, "got 'nms'"),
    ],
)
def test_invalid_argument_is_named(arguments, message):
    with pytest.raises(FacetrainError, match=message):
        facetrain.evaluate_model(**{"predictions": "p", "dataset_directory": "."} | arguments)


@pytest.mark.parametrize(("options", "scales"), [([], "one"), (["--multi_scale"], "multi_scale")])
def test_submission_has_one_file_for_each_test_image(options, scales, root, command, monkeypatch):
    monkeypatch.setattr("facetrain.inference.tta.multi_scale.PIXEL_BUDGET", 50_000)  # limits the upscaled passes
    printed = command("eval", "-d", root, "--split", "test", "--runtime", "onnxruntime", "-f", "out", *options).out
    assert "PARTIAL: 2 of 16097 test images" in printed and read_metrics("out")["protocol"]["scales"] == scales
    with zipfile.ZipFile("out/submission.zip") as archive:
        assert archive.namelist() == [name.replace(".jpg", ".txt") for name in TEST_NAMES]
        (name, count, *lines), blank_lines = (archive.read(n).decode().splitlines() for n in archive.namelist())
    assert (name, int(count)) == (TEST_NAMES[0], len(lines)) and blank_lines == [TEST_NAMES[1], "0"]
    left, top, width, height, score = np.array(lines[0].split(), float)
    assert (
        compute_reference_iou([left, top, left + width, top + height], PORTRAIT_FACE[0] / SCALE) > 0.6 and score > 0.5
    )


def test_submission_with_a_damaged_or_missing_image_is_not_written(root, run_failing_command):
    arguments = "eval", "-d", root, "--split", "test", "--runtime", "onnxruntime", "-f", "out"
    (root / "WIDER_test/images" / TEST_NAMES[1]).write_bytes(b"")
    assert "needs every test image" in run_failing_command(*arguments) and not list(Path("out").glob("[!.]*"))
    (root / "WIDER_test/images" / TEST_NAMES[1]).unlink()
    assert "1 of 2 test images are missing" in run_failing_command(*arguments)
    (root / "wider_face_split/wider_face_test_filelist.txt").unlink()
    assert "no test split" in run_failing_command(*arguments)
