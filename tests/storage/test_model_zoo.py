"""The manifest, the bundled files, and the names that stand for them."""

import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from support.helpers import PORTRAIT, PORTRAIT_FACE

import facetrain
from facetrain.core.boxes import compute_iou
from facetrain.core.file_io import compute_digest
from facetrain.storage import model_zoo
from facetrain.storage.model_zoo import DIRECTORY, ZooResult, read_manifest, resolve_model_name
from facetrain.training.config_resolution import resolve_config

each_entry = pytest.mark.parametrize("entry", read_manifest(), ids=lambda entry: entry.name)


def test_the_manifest_has_the_digest_of_every_bundled_file():
    expected = {(path.parent.name, path.name): compute_digest(path) for path in DIRECTORY.glob("*/*")}
    actual = {(entry.name, name): sha256 for entry in read_manifest() for name, sha256 in entry.sha256.items()}
    assert actual == expected


@each_entry
def test_a_name_loads_a_detector_that_finds_the_portrait(entry):
    detector = facetrain.load(entry.name)
    faces = detector(PORTRAIT)
    assert len(faces) == 1 and compute_iou(faces.boxes, PORTRAIT_FACE)[0, 0] > 0.5
    assert detector.spec.origin["parameters"] == entry.parameters
    assert {result.file for result in entry.results} <= entry.sha256.keys()


@each_entry
def test_a_name_as_init_implies_its_model(entry):
    config = resolve_config([f"init={entry.name}"])
    assert (config["name"], config["init"]) == (entry.name, entry.name)


def test_the_most_accurate_model_has_the_highest_hard_ap_of_those_installed(monkeypatch, tmp_path):
    scores = {"fast": 0.6, "accurate": 0.8, "absent": 0.9}
    entries = [
        replace(read_manifest()[0], name=name, results=[ZooResult("WIDER FACE", "", "model.onnx", {"hard": score})])
        for name, score in scores.items()
    ]
    for name in ("fast", "accurate"):
        (tmp_path / name).mkdir()
    monkeypatch.setattr(model_zoo, "DIRECTORY", tmp_path)
    monkeypatch.setattr(model_zoo, "read_manifest", lambda: entries)
    assert model_zoo.find_most_accurate_model() == tmp_path / "accurate"


@pytest.mark.parametrize(
    ("arguments", "name"), [([], "kestrel"), (["--blur"], "kestrel_large"), (["--blur", "-w", "kestrel"], "kestrel")]
)
def test_detect_blurs_with_the_large_model_by_default(arguments, name, command):
    assert f"with {DIRECTORY / name}/model" in command("detect", PORTRAIT, *arguments).out


def test_a_file_of_a_model_can_be_named():
    assert facetrain.load("kestrel/model.onnx").protocol["weights"] == str(DIRECTORY / "kestrel/model.onnx")
    with pytest.raises(facetrain.FacetrainError, match=r"^kestrel/absent\.onnx does not exist"):
        facetrain.load("kestrel/absent.onnx")


@pytest.mark.parametrize("name", ["kestrel", "kestrel/model.onnx"])
def test_the_users_own_weights_take_precedence(name):
    shutil.copytree(DIRECTORY / "kestrel", "kestrel")
    assert resolve_model_name(Path(name)) == Path(name)


def test_models_prints_the_manifest(command, run_failing_command):
    printed = command("models").out
    for entry in read_manifest():
        values = [f"{value:.3f}" for result in entry.results for value in result.metrics.values()]
        values += [entry.name, entry.training_data, entry.recipe, entry.license, *entry.sha256.values()]
        assert [value for value in values if value not in printed] == []
    assert command("models", "kestrel").out.count("Parameters") == 1
    assert "use one of kestrel" in run_failing_command("models", "absent")
