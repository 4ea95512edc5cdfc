"""No command destroys a user's file or an earlier result, and a failed write names its file."""

import errno
import json
import os
import resource
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
from support.helpers import read_directory_contents, read_metrics, write_wider

from facetrain import FacetrainError
from facetrain.core.file_io import open_atomic, write_file
from facetrain.storage import model_zoo
from facetrain.storage.output_directory import OutputDirectory

KESTREL = model_zoo.DIRECTORY / "kestrel"


def write_results(files, command="job"):
    output = OutputDirectory(Path("out"), command, ["summary" if command == "job" else command])
    with output.stage_files() as directory:
        for name, text in files.items():
            write_file(directory / name, text)
    return output


def read_visible_files(directory="out"):
    paths = (path for path in Path(directory).rglob("[!.]*") if path.is_file())
    return {str(path.relative_to(directory)): path.read_text() for path in paths}


def run_python(script):
    return subprocess.run([sys.executable, "-c", script]).returncode


@contextmanager
def limit_file_size(byte_count):
    """Make a larger write fail as on a full disk: with an `OSError` that has no file name."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (byte_count, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.fixture
def eval_arguments(monkeypatch):
    """Of a one-image set; `correct` and `empty` are directories of predictions for it."""
    write_wider(Path("set"), val={"e/a.jpg": ["10 10 20 20"]})
    write_file(Path("correct/e/a.txt"), "a\n1\n10 10 20 20 0.9\n")
    write_file(Path("empty/e/a.txt"), "a\n0\n")
    monkeypatch.setattr("facetrain.evaluation.evaluator.plot_curves", lambda path, *_: path.touch())  # slow
    return "eval", "-d", "set", "--runtime", "onnxruntime"


def test_repeated_job_creates_no_archive():
    write_results({"summary": "1"})
    assert write_results({"summary": "1", "extra": "2"}).archive_path is None
    assert read_visible_files() == {"summary": "1", "extra": "2"}


def test_other_job_archives_all_earlier_files_and_leaves_no_stale_one():
    write_results({"summary": "1", "event/image": "a"})
    write_results({"other": "x"}, command="other")
    write_file(Path("out/notes"), "mine")
    archive = write_results({"summary": "2"}).archive_path.relative_to("out")
    expected = {"summary": "2", "other": "x", "notes": "mine", f"{archive}/summary": "1", f"{archive}/event/image": "a"}
    assert read_visible_files() == expected and not Path("out/event").exists()


@pytest.mark.parametrize("name", ["summary", "table"])
@pytest.mark.parametrize("is_edited_result", [False, True])
def test_user_file_is_never_replaced(name, is_edited_result):
    write_results({"summary": "1", "table": "1"} if is_edited_result else {})
    write_file(Path("out", name), "mine")
    expected = read_visible_files()
    with pytest.raises(FacetrainError, match=f"out/{name} would be replaced"):
        write_results({"summary": "2", "table": "2"})
    assert read_visible_files() == expected and not list(Path("out").glob("*.part"))


@pytest.mark.parametrize("rename_count", [1, 3, 4, 5])
def test_rerun_recovers_from_a_kill_at_any_rename(rename_count):
    write_results({"summary": "old", "table": "old"})
    status = run_python(f"""
import itertools, os, pathlib
from facetrain.storage.output_directory import OutputDirectory
replace, calls = pathlib.Path.replace, itertools.count(1)
pathlib.Path.replace = lambda *paths: os.kill(os.getpid(), 9) if next(calls) == {rename_count} else replace(*paths)
with OutputDirectory(pathlib.Path("out"), "job", ["summary"]).stage_files() as directory:
    for name in ("summary", "table"):
        (directory / name).write_text("killed")
""")
    assert status == -signal.SIGKILL
    files = read_visible_files()
    assert "summary" not in files or files["summary"] == files["table"]
    write_results({"summary": "new"})
    files = read_visible_files()
    assert [name for name in files if "/" not in name] == ["summary"] and not list(Path("out").rglob("*.part"))
    assert {Path(name).name for name, text in files.items() if text == "old"} == {"summary", "table"}


def test_sigterm_leaves_no_partial_file():
    status = run_python("""
import os, pathlib, signal
from facetrain.cli import main, models
from facetrain.core.file_io import open_atomic
def write_until_terminated(_):
    with open_atomic(pathlib.Path("out/file")):
        signal.raise_signal(signal.SIGTERM)
models.run = write_until_terminated
main(["models"])
""")
    assert status == 128 + signal.SIGTERM and not list(Path("out").iterdir())


def test_write_error_names_the_file_that_failed_among_several_open_ones():
    with (
        pytest.raises(FacetrainError, match=f"cannot write outer: {os.strerror(errno.EFBIG)}"),
        limit_file_size(100),
        open_atomic(Path("outer")) as outer,
        open_atomic(Path("inner")),
    ):
        outer.write(bytes(1 << 20))
    assert not list(Path().iterdir())


def test_eval_on_a_full_disk_names_the_file_and_keeps_earlier_results(eval_arguments, command, run_failing_command):
    command(*eval_arguments, "--predictions", "correct")
    expected = read_directory_contents(Path("output"))
    with limit_file_size(5000):
        assert "cannot write output/pred/pr_ap_all.csv" in run_failing_command(
            *eval_arguments, "--predictions", "empty"
        )
    with limit_file_size(3):
        assert "cannot write output/pred/e/a.txt" in run_failing_command(*eval_arguments, "-w", "kestrel")
    assert read_directory_contents(Path("output")) == expected


def test_second_eval_keeps_the_first_for_compare(eval_arguments, command):
    for predictions in ("correct", "correct", "empty"):
        printed = command(*eval_arguments, "--predictions", predictions).out
    (archive,) = Path("output/pred/previous").iterdir()
    assert (read_metrics(archive)["ap_all"], read_metrics("output/pred")["ap_all"]) == (1, 0) and str(
        archive
    ) in printed
    command("compare", "output/pred/previous", "output/pred", "--output", ".")
    assert json.loads(Path("comparison.json").read_text())["runs"][1]["against_first"]["ap_all"]["difference"] == -1


def test_eval_keeps_its_own_predictions_when_it_scores_them_in_place(eval_arguments, command):
    command(*eval_arguments, "-w", "kestrel")
    expected = Path("output/pred/e/a.txt").read_text()
    command(*eval_arguments, "--predictions", "output/pred")
    assert Path("output/pred/e/a.txt").read_text() == expected


@pytest.mark.parametrize(
    ("arguments", "name"),
    [
        (["eval", "-d", "set", "-w", "kestrel", "-f", "out"], "e/a.txt"),
        (["eval", "-d", "set", "--predictions", "correct", "-f", "out"], "metrics.json"),
        (["inspect", "data=demo", "--output", "out"], "samples.jpg"),
        (["benchmark", "kestrel", "--output", "out"], "benchmark.md"),
        (["compare", "correct", "--output", "out"], "comparison.json"),
        (["export", "--output", "out/mine.onnx"], "mine.onnx"),
    ],
)
def test_command_refuses_to_replace_a_user_file(arguments, name, eval_arguments, run_failing_command):
    write_file(Path("out", name), "mine")
    assert f"out/{name}" in run_failing_command(*arguments)
    assert read_visible_files() == {name: "mine"}


def test_export_archives_another_export_and_replaces_only_its_own_model_file(command, run_failing_command, monkeypatch):
    earlier = (KESTREL / "model.onnx").read_bytes()
    monkeypatch.setattr("facetrain.export.formats.onnx.export_onnx", lambda weights, _: (None, weights.spec))
    monkeypatch.setattr("facetrain.export.graphs.serialize_with_spec", lambda *_: earlier + b"\x12\x01x")
    shutil.copytree(KESTREL, "run")
    write_file(Path("deploy/faces.onnx"), earlier)
    killed_write = open_atomic(Path("deploy/faces.onnx"))
    killed_write.__enter__()

    command("export", "-w", "run", "--output", "deploy/faces.onnx")
    assert [path.read_bytes() for path in Path("deploy").glob("previous/*/faces.onnx")] == [earlier]
    assert not list(Path("deploy").glob("*.part"))
    assert "of other weights" in run_failing_command("export", "-w", "kestrel", "--output", "run/model.onnx")
    command("export", "-w", "run", "--output", "run/model.onnx")
    assert Path("run/model.onnx").read_bytes() != earlier and not Path("run/previous").exists()
