import json
import shutil
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
import torch
from support.helpers import PORTRAIT, REPO

import facetrain
from facetrain import FacetrainError
from facetrain.inference.cascades.serialization import write_cascade
from facetrain.loading import find_artifact
from facetrain.models.checkpoints import read_checkpoint


class MaliciousPickle:
    def __reduce__(self):
        return Path.touch, (Path("ran"),)


def write_modified_checkpoint(trained_run_directory, modify):
    checkpoint = read_checkpoint(trained_run_directory / "best.ckpt")
    modify(checkpoint["facetrain"])
    torch.save(checkpoint, "modified.ckpt")
    return "modified.ckpt"


@pytest.mark.parametrize("name", ["best.ckpt", "model.onnx"])
def test_a_file_loads_outside_its_run_directory(name, trained_run_directory, demo):
    image = demo / "WIDER_val/images/demo/val_000.jpg"
    actual = facetrain.load(shutil.copy(trained_run_directory / name, "renamed.bin"))(image)
    assert len(actual) > 0
    np.testing.assert_allclose(actual.boxes, facetrain.load(trained_run_directory)(image).boxes, atol=0.5)


@pytest.mark.parametrize("name", ["best.ckpt", "model.onnx"])
@pytest.mark.parametrize("fault", ["page", "empty", "truncated"])
def test_an_invalid_weights_file_gets_a_one_line_error(name, fault, trained_run_directory, run_failing_command):
    content = {
        "page": b"<!DOCTYPE html>\n<p>Quota exceeded",
        "empty": b"",
        "truncated": (trained_run_directory / name).read_bytes()[:99_999],
    }
    Path(name).write_bytes(content[fault])
    assert name in run_failing_command("detect", PORTRAIT, "-w", name)
    assert name in run_failing_command("export", "-w", name, "--output", "out.onnx")


def test_a_pickle_runs_no_code():
    torch.save({"state_dict": MaliciousPickle()}, "malicious.ckpt")
    with pytest.raises(FacetrainError, match="more than tensors"):
        facetrain.load("malicious.ckpt")
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    "target",
    [
        "os.mkdir",
        "facetrain.models.checkpoints.Path",
        "facetrain.models.checkpoints.torch.load",
        "facetrain.models.checkpoints.write_checkpoint",
        "facetrain.models_of_mine.Net",
    ],
)
def test_a_checkpoint_names_only_our_classes(target, trained_run_directory):
    path = write_modified_checkpoint(
        trained_run_directory, lambda entry: entry["model"].update(coder={"_target_": target, "_args_": ["ran"]})
    )
    with pytest.raises(FacetrainError, match=target):
        facetrain.load(path)
    assert not Path("ran").exists()


def test_a_checkpoint_cannot_read_the_environment(trained_run_directory):
    with pytest.raises(FacetrainError, match=r"oc\.env"):
        facetrain.load(
            write_modified_checkpoint(
                trained_run_directory, lambda entry: entry["model"]["backbone"].update(stem="${oc.env:HOME}")
            )
        )


def test_a_newer_format_asks_for_an_upgrade(trained_run_directory):
    path = write_modified_checkpoint(
        trained_run_directory, lambda entry: entry.update(spec=json.dumps(json.loads(entry["spec"]) | {"format": 99}))
    )
    with pytest.raises(FacetrainError, match="upgrade facetrain"):
        facetrain.load(path)


@pytest.mark.parametrize(
    "option", [{"size": "big"}, {"size": 0}, {"threshold": 2}, {"threads": 0}, {"device": "tpu"}, {"runtime": "caffe"}]
)
def test_wrong_options_are_named(option, trained_run_directory):
    with pytest.raises(FacetrainError, match=str(*option.values())):
        facetrain.load(trained_run_directory, **option)


def test_detect_runs_an_onnx_file_without_torch(trained_run_directory, demo):
    script = [sys.executable, "-X", "importtime", REPO / "tools" / "detect.py"]
    process = subprocess.run(
        [*script, demo / "WIDER_val", "-w", trained_run_directory, "--draw"], capture_output=True, text=True, check=True
    )
    assert not any(
        f" {library}\n" in process.stderr for library in ("torch", "lightning", "hydra", "scipy", "matplotlib")
    )
    assert len(Path("output/detect/detections.jsonl").read_text().splitlines()) == 40
    assert len(list(Path("output/detect/drawn").rglob("*.jpg"))) == 40


def test_without_weights_the_newest_run_on_real_data_is_selected(
    trained_run_directory, demo, command, run_failing_command
):
    shutil.copytree(trained_run_directory, "output/demo")
    assert "weights/kestrel" in command("eval", "-d", demo).out
    for name in ("older", "newer"):
        record = Path(shutil.copytree(trained_run_directory, f"output/{name}"), "metrics.json")
        record.write_text(record.read_text().replace('"demo": true', '"demo": false'))
    assert "output/newer/model.onnx" in command("eval", "-d", demo, "-c", REPO / "configs/model/blazeface.yaml").out
    assert "of yunet_s" in run_failing_command("eval", "-d", demo, "-c", REPO / "configs/experiment/yunet_s_paper.yaml")


@pytest.mark.parametrize(
    ("name", "prefer_checkpoint", "expected_name", "error"),
    [
        ("one_stage", False, "model.onnx", "ONNX file, not a torch checkpoint"),
        ("one_stage", True, "best.ckpt", None),
        ("one_stage/model.onnx", True, "model.onnx", "ONNX file, not a torch checkpoint"),
        ("hog_svm", True, "detector.json", "is a cascade"),
    ],
)
def test_only_a_checkpoint_artifact_has_a_network(name, prefer_checkpoint, expected_name, error):
    artifact = find_artifact(REPO / "tests/compatibility/fixtures/0.3.1" / name, prefer_checkpoint=prefer_checkpoint)
    assert (artifact.path.name, artifact.is_checkpoint) == (expected_name, error is None)
    with pytest.raises(FacetrainError, match=error) if error else nullcontext():
        assert artifact.load_network().network.stride == artifact.open_backend().spec.stride


@pytest.mark.parametrize("name", ["hog_svm", "viola_jones", "mtcnn"])
def test_a_cascade_is_written_with_the_keys_of_0_3_1(name):
    artifact = find_artifact(REPO / "tests/compatibility/fixtures/0.3.1" / name)
    actual, expected = (
        json.loads(path.read_text()) for path in (write_cascade(artifact.open_backend(), Path()), artifact.path)
    )
    assert actual == expected
