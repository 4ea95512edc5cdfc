import copy
import errno
import json
import logging
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import torch
from support.helpers import REPO, read_directory_contents, read_metrics, write_wider
from support.training import SMALL_RUN, assert_same_weights, call_at_step, stub_export

import facetrain
from facetrain.core.file_io import compute_digest
from facetrain.models.checkpoints import load_weights, read_checkpoint
from facetrain.objectives.dense import Objective
from facetrain.training.network.module import DetectionModule

STEPS = 40


@pytest.fixture(scope="module")
def overrides(demo):
    return [*SMALL_RUN, "data=demo", f"data.root={demo}", f"steps={STEPS}", "run_dir=run"]


@pytest.fixture(scope="module")
def uninterrupted_run_directory(overrides, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("facetrain.training.network.procedure.finalize_run", lambda *_: None)
        return facetrain.train_model(overrides, run_directory=tmp_path_factory.mktemp("uninterrupted")).directory


def test_a_run_learns_and_writes_its_files(trained_run_directory):
    expected = {"best.ckpt", "last.ckpt", "model.onnx", "config.yaml", "provenance.json", "metrics.json"}
    expected |= {"curves.png", "losses.png", "checks.png"}
    assert expected < {path.name for path in trained_run_directory.iterdir()}
    result = read_metrics(trained_run_directory)
    assert result["demo_ap"] > 0.8 and "easy" not in result and "DEMO" in result["notes"][0]
    assert (result["images"], result["training"]["steps"]) == (40, 250)
    for name in ("best.ckpt", "model.onnx"):
        assert facetrain.load(trained_run_directory / name).threshold == result["training"]["threshold"]


@pytest.mark.parametrize("weights", ["best.ckpt", "model.onnx"])
def test_training_and_eval_give_the_same_ap(weights, trained_run_directory, demo, command):
    command("eval", "-w", trained_run_directory / weights, "-d", demo, "-f", "model")
    command("eval", "--predictions", "model", "-d", demo, "-f", "files")
    assert read_metrics("model")["demo_ap"] == read_metrics("files")["demo_ap"]
    assert read_metrics("model")["demo_ap"] == pytest.approx(read_metrics(trained_run_directory)["demo_ap"], abs=0.002)


def test_train_model_prints_only_when_verbose(overrides, monkeypatch, capfd):
    stub_export(monkeypatch)
    logger = logging.getLogger("facetrain")  # as it is before any command has configured it
    monkeypatch.setattr(logger, "handlers", [])
    logger.setLevel(logging.NOTSET)
    run = facetrain.train_model([*overrides, "steps=2", "validation.checks=1"], run_directory=Path("a, b"))
    assert capfd.readouterr() == ("", "")
    assert (run.directory, run.weights) == (Path.cwd() / "a, b", Path.cwd() / "a, b/best.ckpt")
    assert run.metrics["training"]["steps"] == 2
    assert facetrain.train_model("resume=a, b", verbose=True) == run
    assert "finished already" in capfd.readouterr().out


def test_from_run_repeats_a_run_exactly(uninterrupted_run_directory, command, skip_finalization):
    printed = command("train", "--from_run", uninterrupted_run_directory, "run_dir=run")
    assert_same_weights("run", uninterrupted_run_directory)
    assert "but was" not in printed.err


def test_from_run_warns_about_changed_labels(uninterrupted_run_directory, demo, command, skip_finalization):
    labels_path = shutil.copytree(demo, Path("moved")) / "wider_face_split/wider_face_train_bbx_gt.txt"
    name, count, first_row, *lines = labels_path.read_text().splitlines()
    labels_path.write_text("\n".join([name, count, f"1 {first_row.split(maxsplit=1)[1]}", *lines]))
    overrides = "data.root=moved", "steps=1", "validation.checks=1"
    warnings = command("train", "--from_run", uninterrupted_run_directory, *overrides).err.splitlines()
    assert [line.split()[0] for line in warnings if "but was" in line] == ["labels.train_sha256"]


def test_provenance_names_the_commit_and_the_libraries(uninterrupted_run_directory):
    provenance = json.loads((uninterrupted_run_directory / "provenance.json").read_text())
    assert provenance["libraries"]["numpy"] == np.__version__
    assert provenance["hardware"]["process_count"] == 1
    if (REPO / ".git").exists():
        commit = subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=REPO, text=True).strip()
        assert provenance["code"]["commit"].removesuffix("-dirty") == commit


def test_the_last_steps_run_in_the_mode_that_inference_uses(overrides, command, monkeypatch, skip_finalization):
    original, is_inference_mode = DetectionModule.training_step, []

    def training_step(self, batch, *arguments):
        network = copy.deepcopy(self.network)
        with torch.no_grad():
            is_inference_mode.append(torch.equal(network(*batch).logits, network.eval()(*batch).logits))
        return original(self, batch, *arguments)

    monkeypatch.setattr(DetectionModule, "training_step", training_step)
    settings = "steps=12", "validation.checks=1", "optim.frozen_norm_fraction=0.25", "trainer.precision=32-true"
    command("train", *overrides, *settings)
    assert is_inference_mode == [False] * 10 + [True] * 2


def test_a_result_records_how_to_repeat_it(trained_run_directory, demo, command):
    options = "--size", "160", "-o", "inference.suppression=nms", "threshold=0.01"
    command("eval", "-w", trained_run_directory, "-d", demo, *options)
    for protocol, size, threshold in (
        (read_metrics(trained_run_directory)["protocol"], "native", 0.02),
        (read_metrics("output/pred")["protocol"], "160", 0.01),
    ):
        assert protocol["weights_sha256"] == compute_digest(trained_run_directory / "model.onnx")
        assert [protocol[key] for key in ("size", "scales", "flip", "score_threshold")] == [
            size,
            "one",
            False,
            threshold,
        ]
        assert {"suppression_iou", "max_faces", "max_candidates_per_megapixel"} < protocol.keys()
    assert protocol["suppression"] == "nms"


def test_a_stopped_run_resumes_to_the_weights_of_an_uninterrupted_one(
    overrides, uninterrupted_run_directory, command, monkeypatch, skip_finalization
):
    call_at_step(monkeypatch, 13, lambda: signal.raise_signal(signal.SIGTERM))
    assert "resume=" in command("train", *overrides, status=143).err.splitlines()[-1]
    assert read_checkpoint(Path("run/last.ckpt"))["budget"]["step"] == 14
    call_at_step(monkeypatch, 29, lambda: signal.raise_signal(signal.SIGINT))  # a validation follows this step
    command("train", "resume=run", status=130)
    call_at_step(monkeypatch, STEPS - 1, lambda: signal.raise_signal(signal.SIGTERM))
    command("train", "resume=run", status=143)
    command("train", "resume=run")
    assert_same_weights("run", uninterrupted_run_directory)
    actual, expected = (
        read_checkpoint(Path(run, "last.ckpt"))["callbacks"]["progress"]["checks"]
        for run in ("run", uninterrupted_run_directory)
    )
    assert actual == expected and len(actual) == 4


def test_a_killed_run_resumes_and_finishes(overrides, command, run_failing_command, monkeypatch):
    stub_export(monkeypatch)
    arguments = [sys.executable, REPO / "train.py", *overrides, "save_every=0.001s"]
    with subprocess.Popen(arguments, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None and not Path("run/best.ckpt").exists():
            time.sleep(0.01)
        process.send_signal(signal.SIGSTOP)
        try:
            assert "another process" in run_failing_command("train", "resume=run")
        finally:
            process.kill()
    assert 0 < load_weights(Path("run/last.ckpt")).spec.origin["steps"] < STEPS
    command("train", "resume=run")
    assert read_metrics("run")["training"]["steps"] == STEPS and not list(Path("run").glob(".*.part"))
    assert "finished already" in command("train", "resume=run").out


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_to_the_whole_process_group_saves_and_ends_the_workers(signal_number, overrides):
    arguments = [
        sys.executable,
        REPO / "train.py",
        *overrides,
        "steps=1000000",
        "loader.workers=1",
        "save_every=0.001s",
    ]
    with subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True, start_new_session=True) as process:
        try:
            last = Path("run/last.ckpt")
            while process.poll() is None and not (last.exists() and read_checkpoint(last)["budget"]["step"]):
                time.sleep(0.3)
            os.killpg(process.pid, signal_number)
            printed = process.communicate(timeout=60)[1]  # which returns once no worker holds the pipe
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    assert process.returncode == 128 + signal_number
    assert "and saved" in printed.splitlines()[-1] and "Traceback" not in printed


def test_a_full_disk_leaves_a_checkpoint_that_resumes(
    overrides, uninterrupted_run_directory, command, monkeypatch, skip_finalization
):
    def raise_full_disk(_descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        call_at_step(patch, 25, lambda: patch.setattr(os, "fsync", raise_full_disk))
        assert "No space left" in command("train", *overrides, "save_every=0.001s", status=1).err.splitlines()[-1]
    assert load_weights(Path("run/last.ckpt")).spec.origin["steps"] == 25
    command("train", "resume=run")
    assert_same_weights("run", uninterrupted_run_directory)


def test_a_full_disk_under_the_csv_log_is_named(overrides, command, monkeypatch, skip_finalization):
    def raise_full_disk(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr("lightning.pytorch.loggers.CSVLogger.log_metrics", raise_full_disk)
    assert "run/logs: No space left" in command("train", *overrides, status=1).err.splitlines()[-1]


def test_a_loss_that_is_not_finite_stops_the_run_and_preserves_the_checkpoint(overrides, command, monkeypatch):
    call_at_step(
        monkeypatch,
        5,
        lambda: monkeypatch.setattr(Objective, "__call__", lambda *_: {"class": torch.tensor(torch.nan)}),
    )
    assert "not finite at step 5" in command("train", *overrides, "save_every=0.001s", status=1).err.splitlines()[-1]
    weights = load_weights(Path("run/last.ckpt"))
    assert weights.spec.origin["steps"] == 5 and all(tensor.isfinite().all() for tensor in weights.network.parameters())


def test_a_resumed_budget_gets_only_the_remaining_time(demo, command, monkeypatch, skip_finalization):
    call_at_step(monkeypatch, 2, lambda: signal.raise_signal(signal.SIGTERM))
    command("train", *SMALL_RUN, "data=demo", f"data.root={demo}", "budget=1h", "run_dir=run", status=143)
    checkpoint = read_checkpoint(Path("run/last.ckpt"))
    checkpoint["budget"]["elapsed"] = 3600.0
    torch.save(checkpoint, "run/last.ckpt")
    command("train", "resume=run")
    assert read_checkpoint(Path("run/last.ckpt"))["budget"]["step"] == 3


def test_a_used_directory_is_never_overwritten(trained_run_directory, overrides, demo, run_failing_command):
    before = read_directory_contents(trained_run_directory)
    assert "resume=" in run_failing_command("train", *overrides, f"run_dir={trained_run_directory}")
    assert "keeps its seed" in run_failing_command("train", f"resume={trained_run_directory}", "seed=1")
    assert "is a run" in run_failing_command(
        "eval", "-w", trained_run_directory, "-d", demo, "-f", trained_run_directory
    )
    assert read_directory_contents(trained_run_directory) == before


def test_resuming_runs_no_foreign_code(trained_run_directory, run_failing_command):
    Path("run").mkdir()
    config = (trained_run_directory / "config.yaml").read_text()
    Path("run/config.yaml").write_text(config.replace("facetrain.training.LinearDecay", "subprocess.Popen"))
    assert "subprocess.Popen" in run_failing_command("train", "resume=run")


def test_init_starts_from_the_weights_of_the_same_model_only(
    trained_run_directory, overrides, command, run_failing_command, skip_finalization
):
    assert "differs from this model" in run_failing_command("train", *overrides, f"init={trained_run_directory}")
    command(
        "train", *overrides, "model=blazeface", f"init={trained_run_directory}", "steps=1", "optim.optimizer.lr=0.0"
    )
    before, after = (
        dict(load_weights(path / "best.ckpt").network.named_parameters())
        for path in (trained_run_directory, Path("run"))
    )
    torch.testing.assert_close(after, before)


def test_broken_files_are_named_and_counted_and_the_data_is_unchanged(command, tmp_path, monkeypatch):
    stub_export(monkeypatch)
    faces = {f"{name}.jpg": ["10 10 30 30"] for name in ("good", "cut", "empty")}
    root = write_wider(
        tmp_path / "café (1), ${x}", train=faces | {"odd.jpg": ["5 5 0 9", "nan 1 9 9"], "none.jpg": []}, val=faces
    )
    for images in root.glob("WIDER_*/images"):
        (images / "cut.jpg").write_bytes((images / "good.jpg").read_bytes()[:2000])
        (images / "empty.jpg").write_bytes(b"")
    before = read_directory_contents(root)
    printed = command("train", *SMALL_RUN, f"data.root={root}", "steps=4", "run_dir=run=1 (é)")
    problems, result = Path("run=1 (é)/data_problems.txt").read_text(), read_metrics("run=1 (é)")
    assert all(name in problems for name in ("cut.jpg", "empty.jpg", "bbx_gt.txt:12", "bbx_gt.txt:13"))
    assert "4 images or boxes are left out" in printed.err and "count as missed" in printed.out
    assert (result["images"], result["unreadable"]) == (3, ["cut.jpg", "empty.jpg"])
    assert read_directory_contents(root) == before


def test_landmarks_train_and_are_measured_on_held_out_images(data, mini, command, tmp_path):
    (tmp_path / "set" / "train").mkdir(parents=True)
    shutil.copyfile(mini / "retinaface" / "train" / "label.txt", tmp_path / "set" / "train" / "label.txt")
    (tmp_path / "set" / "train" / "images").symlink_to(mini / "WIDER_train" / "images")
    released = [f"init={data}/peers/yunet/yunet_s.pth", "model=yunet_s"]
    command("train", *released, "data=retinaface", "data.root=set", "steps=4", "run_dir=run")
    assert read_metrics("run")["images"] == len(Path("run/val.txt").read_text().splitlines())
    # The released weights measure 0.118 on these images.
    assert read_metrics("run")["landmark_error"] < 0.13 and read_metrics("run")["landmark_faces"] > 20
