"""A `detect` job replaces its own earlier results, and destroys nothing else."""

import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
from filelock import FileLock
from PIL import Image, ImageOps
from support.helpers import read_directory_contents
from support.media import SMALL_PORTRAIT, load_detector, read_records

import facetrain
from facetrain.media.jobs.manifest import LOCK_NAME

GROUP = Image.fromarray(np.hstack([SMALL_PORTRAIT] * 3))


@pytest.fixture(scope="module")
def run_job():
    detector = load_detector()
    return lambda paths, output="out", **options: facetrain.detect_files(detector, paths, output, **options)


def save_image(name, image=SMALL_PORTRAIT):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    image.save(name)


def read_results(directory="out"):
    files = read_directory_contents(Path(directory)).items()
    return {path.relative_to(directory).as_posix(): content for path, content in files if path.name[0] != "."}


@pytest.mark.parametrize("second_directory", ["day2", "day1"], ids=["other_directory", "same_path_new_content"])
def test_conflicting_results_are_archived_with_their_records(second_directory, run_job):
    save_image("day1/a.jpg", GROUP)
    run_job("day1", blur=True, crop=True)
    expected = read_results()
    save_image(f"{second_directory}/a.jpg", ImageOps.mirror(SMALL_PORTRAIT))
    summary = run_job(second_directory, blur=True, crop=True)
    assert read_results(summary.archive_directory) == expected
    assert Image.open("out/blurred/a.jpg").size == SMALL_PORTRAIT.size and len(list(Path("out/crops").iterdir())) == 1


def test_jobs_on_other_names_or_outputs_leave_earlier_files_in_place(run_job):
    save_image("a.jpg")
    save_image("b.jpg")
    run_job("a.jpg", draw=True, crop=True)
    for name in ("a.jpg", "b.jpg"):
        expected = read_results()
        summary = run_job(name, blur=True)
        assert read_results(summary.archive_directory) == {"detections.jsonl": expected.pop("detections.jsonl")}
        assert expected.items() <= read_results().items() and [record["path"] for record in read_records("out")] == [
            name
        ]


def test_a_repeated_job_replaces_its_results_and_deletes_its_stale_crops(run_job):
    save_image("in/sub/a.jpg", GROUP)
    assert run_job("in", crop=True, align=True).faces == 3
    Path("out/crops/notes.txt").write_text("mine")
    save_image("in/added.jpg")
    assert run_job("in", crop=True, align=True, max_faces=1).archive_directory is None
    referenced = {
        face[key] for record in read_records("out") for face in record["faces"] for key in ("crop", "aligned")
    }
    assert len(referenced) == 4 and read_results().keys() == referenced | {"detections.jsonl", "crops/notes.txt"}


def test_edited_results_and_those_of_a_removed_input_are_archived(run_job):
    for name in ("edited", "removed", "unchanged"):
        save_image(f"in/{name}.jpg")
    run_job("in", "in", blur=True)
    Path("in/blurred/edited.jpg").write_bytes(b"retouched")
    Path("in/removed.jpg").unlink()
    archived = read_results(run_job("in", "in", blur=True).archive_directory)
    assert archived.keys() == {"detections.jsonl", "blurred/edited.jpg", "blurred/removed.jpg"}
    assert archived["blurred/edited.jpg"] == b"retouched"
    summary = run_job("in", "in", blur=True)  # the archive is not an input
    assert (summary.images, summary.archive_directory) == (2, None)


@pytest.mark.parametrize("name", ["blurred/a.jpg", "crops/a.jpg_0.jpg", "detections.jsonl"])
@pytest.mark.parametrize("is_used", [False, True])
def test_a_conflicting_foreign_file_is_refused_and_nothing_changes(name, is_used, run_job):
    save_image("a.jpg")
    save_image("b.jpg")
    if is_used:
        run_job("b.jpg", blur=True, crop=True)
    Path("out", name).parent.mkdir(parents=True, exist_ok=True)
    Path("out", name).write_text("mine")
    expected = read_results()
    with pytest.raises(facetrain.FacetrainError, match=f"{name} would be overwritten"):
        run_job("a.jpg", blur=True, crop=True)
    assert read_results() == expected


def test_results_without_a_manifest_from_an_earlier_release_are_archived(run_job):
    save_image("a.jpg")
    save_image("out/blurred/a.jpg", GROUP)
    Path("out/.blurred.facetrain").touch()
    Path("out/detections.jsonl").write_text('{"path": "a.jpg", "width": 1, "height": 1, "faces": []}\n')
    expected = read_results()
    assert read_results(run_job("a.jpg", blur=True).archive_directory) == expected
    assert run_job("a.jpg", blur=True).archive_directory is None


def test_a_killed_job_leaves_no_partial_file_after_the_next(run_job):
    save_image("in/sub/a.jpg")
    save_image("in/sub/b.jpg")
    script = """
import os, facetrain
detector = facetrain.load(runtime="onnxruntime")
detector.workers = 1
os.fsync = lambda _: os._exit(9) if os.path.exists("out/blurred/sub/a.jpg") else None
facetrain.detect_files(detector, "in", "out", blur=True)"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 9
    assert len(list(Path("out").rglob(".*.part"))) == 2
    assert run_job("in", blur=True).images == 2 and not list(Path("out").rglob(".*.part"))


def test_a_job_waits_for_another_in_the_same_directory(run_job):
    save_image("a.jpg")
    thread = threading.Thread(target=run_job, args=["a.jpg"])
    with FileLock(Path("out", LOCK_NAME)):
        thread.start()
        thread.join(0.3)
        assert thread.is_alive() and not read_results()
    thread.join()
    assert len(read_records("out")) == 1
