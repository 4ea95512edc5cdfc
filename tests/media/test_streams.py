"""Cameras, URLs and standard input. Every server is on loopback, and the camera is FFmpeg's test pattern."""

import io
import signal
import subprocess
import sys
import threading
import time
import traceback
from contextlib import closing
from itertools import islice
from pathlib import Path

import av
import numpy as np
import pytest
from support.live_server import FRAME_COUNT, PASSWORD, read_frame_number, serve_camera
from support.media import decode_images, load_detector, read_records, write_clip

import facetrain
from facetrain.media.sources import parse_source


@pytest.fixture(autouse=True)
def shorten_retry_interval(monkeypatch):
    monkeypatch.setattr("facetrain.media.live.RETRY_SECONDS", 0.05)


def wait_until(condition, timeout=60):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("rtsp://admin:secret@camera:554/live", "rtsp://camera:554/live"),
        ("RTSP://admin:se@cret@camera/live", "rtsp://camera/live"),
        ("rtsp://admin:se/cr?et@camera/live", "rtsp://***"),
        ("rtsp://camera/user=admin_password=secret_channel=1", "rtsp://camera/user=***"),
        ("https://host/a.mp4?token=secret", "https://host/a.mp4?***"),
        ("http://host/video?password=se@cret", "http://***"),
    ],
)
def test_a_label_has_no_credentials(url, expected):
    stream = parse_source(url)
    assert str(stream) == expected and "cret" not in repr(stream) + stream.file_stem


def test_digits_are_a_camera_unless_they_name_a_path():
    Path("2024").mkdir()
    assert [str(parse_source(source)) for source in (0, "1", "2024", Path("3"))] == [
        "camera 0",
        "camera 1",
        "2024",
        "3",
    ]


@pytest.mark.parametrize("scheme", ["rtsp", "http"])
def test_a_slow_consumer_gets_the_newest_frame_and_no_backlog(scheme):
    with (
        serve_camera(scheme, "stall") as server,
        closing(facetrain.detect_stream(load_detector(), server.url, track=True)) as results,
    ):
        next(results)
        server.has_sent_frames.wait()
        time.sleep(0.5)
        frame, faces = next(results)
        assert frame.index == read_frame_number(frame) >= FRAME_COUNT - 2  # a parser holds the last frame back
        assert len(faces.track_ids) == 1 and frame.shape == (144, 128, 3)
        server.is_stopped.set()


@pytest.mark.parametrize("scheme", ["rtsp", "http"])
def test_a_job_reconnects_after_a_stall_and_keeps_its_outputs_when_the_source_is_lost(scheme, command, monkeypatch):
    monkeypatch.setattr("facetrain.media.containers.READ_TIMEOUT", 0.5)
    with serve_camera(scheme, "stall", "close") as server:
        printed = command("detect", server.url, "--draw", "--reconnect_timeout", "0.1", status=1)
    *records, error_record = read_records()
    assert "reconnecting" in printed.err and "reconnect_timeout=0.1" in error_record["error"]
    assert records[0]["frame"] < FRAME_COUNT < records[-1]["frame"] and all(record["faces"] for record in records)
    assert (np.diff([record["time"] for record in records]) > 0).all()
    (copy_path,) = Path("output/detect/drawn").iterdir()
    assert len(decode_images(copy_path)) == len(records)
    written = b"".join(bytes(path) + path.read_bytes() for path in Path("output").rglob("*") if path.is_file())
    assert PASSWORD.encode() not in written + (printed.out + printed.err).encode()


@pytest.mark.parametrize("scheme", ["rtsp", "http"])
def test_a_wrong_password_is_in_no_message_or_traceback(scheme):
    with serve_camera(scheme, "close") as server, pytest.raises(facetrain.FacetrainError, match="401") as error:
        next(facetrain.detect_stream(load_detector(), server.url.replace(PASSWORD, PASSWORD * 2)))
    assert PASSWORD not in "".join(traceback.format_exception(error.value))


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_leaves_whole_records_and_a_playable_copy(signal_number):
    records_path = Path("output/detect/detections.jsonl")
    with serve_camera("rtsp", "never") as server:
        arguments = [sys.executable, "-m", "facetrain", "detect", server.url, "--blur", "--track", "--crop"]
        with subprocess.Popen(arguments, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as process:
            try:
                wait_until(lambda: process.poll() or (records_path.exists() and records_path.stat().st_size))
            finally:
                process.send_signal(signal_number)
            assert (process.wait(30), process.stderr.read()) == (130, b"interrupted\n")
    (copy_path,), records = Path("output/detect/blurred").iterdir(), read_records()
    images = decode_images(copy_path)
    assert len(images) == len(records) > 1 and not any(map(len, load_detector()(images)))
    assert Path("output/detect", records[-1]["faces"][0]["crop"]).is_file()
    with av.open(copy_path) as container:
        assert container.duration / av.time_base >= records[-1]["time"] - records[0]["time"]


def test_a_file_on_a_server_or_in_a_pipe_loses_no_frame_or_audio_and_replaces_no_recording(mirror, monkeypatch):
    content = write_clip("a.mkv", 6).read_bytes()
    (mirror.directory / "a.mkv").write_bytes(content)
    with subprocess.Popen(["cat", "a.mkv"], stdout=subprocess.PIPE) as process:
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(process.stdout))
        sources = [f"http://127.0.0.1:{mirror.server_port}/a.mkv", "-"]
        summary = facetrain.detect_files(load_detector(), sources, "out", draw=True)
    assert (summary.frames, summary.faces, summary.failed, summary.lost) == (12, 12, {}, {})
    for path in Path("out/drawn").iterdir():
        with av.open(path) as container:
            assert sum(frame.samples for frame in container.decode(audio=0)) >= 6 * 1600

    recording = Path("out/drawn/stdin.mkv").read_bytes()
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(content)))
    summary = facetrain.detect_files(load_detector(), "-", "out", draw=True)
    assert (summary.archive_directory / "drawn/stdin.mkv").read_bytes() == recording


def test_a_piped_mp4_is_refused_with_the_remedy(monkeypatch):
    with subprocess.Popen(["cat", write_clip("a.mp4", 60)], stdout=subprocess.PIPE) as process:
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(process.stdout))
        with pytest.raises(facetrain.FacetrainError, match="pipe Matroska"):
            list(facetrain.detect_stream(load_detector(), "-"))


def test_a_camera_is_read_until_the_generator_is_closed(monkeypatch):
    pattern = "color=c=red:s=64x48:r=100,format=yuyv422,realtime"
    containers, threads = [], set(threading.enumerate())
    monkeypatch.setattr(
        "facetrain.media.containers._open_camera",
        lambda index: containers.append(index) or av.open(pattern, "r", "lavfi"),
    )
    with closing(facetrain.detect_stream(load_detector(), 3)) as results:
        frames = [frame for frame, _ in islice(results, 3)]
    assert containers == [3] and frames[0].time < frames[1].time < frames[2].time
    np.testing.assert_allclose(frames[2].mean(axis=(0, 1)), (255, 0, 0), atol=4)
    wait_until(lambda: set(threading.enumerate()) <= threads)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([f"ftp://admin:{PASSWORD}@127.0.0.1/a.mp4"], "ftp://127.0.0.1/a.mp4 has an unsupported scheme"),
        (["98", "99"], "camera 98 does not end"),
        (["-", "--labels", "a.jsonl"], "stdin is a stream"),
        (["-", "--blur_style", "solid"], "add --blur"),
        (["-", "--reconnect_timeout", "-1"], "reconnect_timeout must be >= 0"),
    ],
)
def test_invalid_arguments_are_refused_before_anything_is_written(arguments, message, run_failing_command):
    assert message in run_failing_command("detect", *arguments) and not Path("output").exists()
