"""Blurred and drawn copies of videos."""

from pathlib import Path
from types import SimpleNamespace

import av
import numpy as np
import pytest
from support.media import load_detector, read_records, render_scene, write_clip

import facetrain
from facetrain.core.image_ops import resize_image
from facetrain.inference.backend_detector import BackendDetector

FACE = np.s_[50:125, 72:137]  # in the first frame; it moves a pixel to the right in each


def read_playback(path):
    with av.open(path) as container:
        frames, duration = list(container.decode(video=0)), container.duration / av.time_base
    with av.open(path) as container:
        audio = [bytes(packet) for packet in container.demux(audio=0) if packet.size] if container.streams.audio else []
    times, images = [frame.time for frame in frames], [frame.to_ndarray(format="rgb24") for frame in frames]
    return SimpleNamespace(times=times, images=images, rotation=frames[0].rotation, duration=duration, audio=audio)


def measure_detail(image, shift=0):
    patch = np.roll(image, -shift, axis=1)[FACE].astype(float)
    return np.abs(np.diff(patch, 2, axis=0)).mean()


def test_every_frame_is_blurred_though_two_are_missed_and_the_audio_is_kept(command, monkeypatch):
    detect, missed_images = BackendDetector.detect, [render_scene(index) for index in (15, 16)]  # 15 is a keyframe

    def detect_with_misses(self, image):
        faces = detect(self, image)
        copies = (resize_image(missed, image.shape[1] / missed.shape[1]) for missed in missed_images)
        is_missed = any(copy.shape == image.shape and np.abs(image.astype(int) - copy).mean() < 2.5 for copy in copies)
        return faces[:0] if is_missed else faces

    monkeypatch.setattr(BackendDetector, "detect", detect_with_misses)
    command("detect", write_clip("a.mp4", 32), "--blur", "--draw")
    records, source = read_records(), read_playback("a.mp4")
    assert [record["frame"] for record in records if not record["faces"]] == [15, 16] and records[30]["time"] == 1.001
    for directory in ("drawn", "blurred"):
        copy = read_playback(f"output/detect/{directory}/a.mp4")
        assert (copy.times, copy.audio) == (source.times, source.audio)
        assert copy.duration == pytest.approx(source.duration, abs=0.002)
        assert np.abs(copy.images[9][:, 260:].astype(int) - source.images[9][:, 260:]).mean() < 2
    for index, (before, after) in enumerate(zip(source.images, copy.images, strict=True)):
        assert measure_detail(after, index) < 0.2 * measure_detail(before, index)
    assert b"48.8577" in Path("a.mp4").read_bytes()
    assert b"48.8577" not in Path("output/detect/blurred/a.mp4").read_bytes()


@pytest.mark.parametrize(
    ("turn_count", "mirror"), [(1, False), (2, False), (3, False), (0, True), (1, True), (2, True)]
)
def test_a_rotated_video_is_searched_upright_and_keeps_its_rotation(turn_count, mirror):
    summary = facetrain.detect_files(
        load_detector(), write_clip("a.mov", 4, turn_count=turn_count, mirror=mirror), "out", blur=True, draw=True
    )
    x1, y1, x2, y2 = read_records("out")[0]["faces"][0]["box"]
    assert summary.faces == 4 and abs(x1 + x2 - 210) < 20 and abs(y1 + y2 - 178) < 20
    source, blurred, drawn = (read_playback(path) for path in ("a.mov", "out/blurred/a.mov", "out/drawn/a.mov"))
    assert source.rotation == blurred.rotation == drawn.rotation
    before, after, drawn_image = (
        np.rot90(playback.images[0], turn_count)[:, :: -1 if mirror else 1] for playback in (source, blurred, drawn)
    )
    assert measure_detail(after) < 0.2 * measure_detail(before) and np.abs(drawn_image.astype(int) - before).mean() < 6


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("a.mp4", {"timestamps": [0, 1, 2, 7, 8, 20, 21, 22]}),
        ("a.MP4", {"pixel_format": "yuv444p", "width": 321, "height": 241, "audio_codec": None}),
        ("a.mkv", {"pixel_format": "yuv420p10le"}),
        ("a.avi", {"codec": "mjpeg", "pixel_format": "yuvj420p", "audio_codec": "pcm_s16le"}),
        ("a.avi", {"codec": "mpeg4", "audio_codec": "mp2"}),
        ("a.webm", {"codec": "libvpx", "audio_codec": "libopus"}),
        ("a.ts", {}),
        ("it's a:b [1].mov", {"audio_codec": "pcm_s16le"}),
    ],
)
def test_copies_keep_the_timing_and_audio_of_common_formats(name, settings):
    summary = facetrain.detect_files(
        load_detector(), write_clip(Path(name).absolute(), 8, **settings), "out", blur=True, crop=True
    )
    assert summary.failed == {} and summary.faces == len(list(Path("out/crops").glob("*.jpg"))) == 8
    (copy,) = Path("out/blurred").absolute().iterdir()
    before, after = read_playback(Path(name).absolute()), read_playback(copy)
    np.testing.assert_allclose(np.diff(after.times), np.diff(before.times), atol=0.002)
    assert len(after.audio) == len(before.audio) and after.images[0].shape == before.images[0].shape
    assert (
        measure_detail(after.images[0]) < 0.25 * measure_detail(before.images[0])
        and abs(after.images[0][:, 260:].mean() - 90) < 3
    )


def test_a_damaged_video_is_reported_leaves_no_copy_and_stops_no_other(command):
    content = write_clip("cut.mkv", 90, audio_codec=None, width=296).read_bytes()
    write_clip("good.mkv", 2)
    Path("cut.mkv").write_bytes(content[: len(content) * 2 // 3])
    Path("empty.mp4").touch()
    Path("list.mp4").write_text("ffconcat version 1.0\nfile good.mkv\n")
    printed = command("detect", "cut.mkv", "empty.mp4", "list.mp4", "gone.mp4", "good.mkv", "--blur", status=1)
    assert all(name in printed.err for name in ("cut.mkv", "empty.mp4", "list.mp4", "gone.mp4", "4 of 5"))
    assert {path.name for path in Path("output/detect/blurred").iterdir()} == {"good.mkv"}


def test_a_tag_that_is_not_utf8_is_ignored():
    Path("a.mkv").write_bytes(write_clip("a.mkv", 3).read_bytes().replace(b"+48.85", b"caf\xe9 \xff"))
    assert facetrain.detect_files(load_detector(), "a.mkv", "out").frames == 3
