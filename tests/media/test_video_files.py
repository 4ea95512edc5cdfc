"""Which video files `detect` accepts, and what its copies keep of them."""

import struct
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest
from support.media import SMALL_PORTRAIT, load_detector, read_records

import facetrain
from facetrain.media.frame import Frame
from facetrain.media.video_reader import VideoReader

IMAGE = np.array(SMALL_PORTRAIT)[:144]
RATE = 25
HDR10_PARAMETERS = (
    "master-display=G(13250,34500)B(7500,3000)R(34000,16000)WP(15635,16450)L(10000000,50):max-cll=900,300"
)


@pytest.fixture(scope="module")
def detector():
    return load_detector()


def write_video(name, codec, audio_codec=None, frame_count=3, image=IMAGE, audio_seconds=0, options=None, **settings):
    sample_rate = 8000 if audio_codec == "pcm_alaw" else 48000 if name.endswith("mxf") else 44100
    with av.open(name, "w") as container:
        video = container.add_stream(codec, RATE, options or {"b": "1M"})
        for key, value in ({"height": len(image), "width": image.shape[1], "pix_fmt": "yuv420p"} | settings).items():
            setattr(video.cctx, key, value)
        audio = container.add_stream(audio_codec, sample_rate, {"b": "64k"}, layout="mono") if audio_codec else None
        for index in range(frame_count):
            frame = av.VideoFrame.from_ndarray(np.roll(image, index, 1), "rgb24" if image.shape[2] == 3 else "rgba")
            frame.pts, frame.time_base = index, Fraction(1, RATE)
            container.mux(video.encode(frame))
        container.mux(video.encode(None))
        if audio:
            times = np.arange(int(sample_rate * (audio_seconds or frame_count / RATE)), dtype=np.float32) / sample_rate
            samples = av.AudioFrame.from_ndarray(np.sin(2 * np.pi * 440 * times)[None] / 2, "flt", "mono")
            samples.sample_rate, samples.pts = sample_rate, 0
            container.mux(audio.encode(samples) + audio.encode(None))
    return Path(name)


def count_frames(path):
    reader = VideoReader(path)
    try:
        return sum(isinstance(item, Frame) for item in reader)
    finally:
        reader.close()


def decode_first_frame(path):
    with av.open(path) as container:
        return next(container.decode(video=0))


@pytest.mark.parametrize(
    ("name", "codec", "audio_codec"),
    [
        ("a.flv", "flv", "aac"),
        ("a.flv", "libx264", None),
        ("a.wmv", "wmv2", "wmav2"),
        ("a.ts", "libx264", "aac"),
        ("a.m2ts", "mpeg2video", None),
        ("a.mpg", "mpeg2video", "mp2"),
        ("a.mpg", "mpeg1video", None),
        ("a.avi", "mpeg4", "pcm_alaw"),
        ("a.mxf", "mpeg2video", "pcm_s16le"),
    ],
)
def test_a_truncated_video_is_refused_and_a_complete_one_is_not(name, codec, audio_codec):
    path = write_video(name, codec, audio_codec, 50, audio_seconds=3)  # the audio outlasts the frames
    assert count_frames(path) == 50
    content = path.read_bytes()
    for kept_fraction in (0.3, 0.45, 0.6):
        path.write_bytes(content[: int(len(content) * kept_fraction)])
        with pytest.raises(facetrain.FacetrainError, match=rf"{name} is (truncated|damaged)"):
            count_frames(path)


@pytest.mark.parametrize(("name", "codec", "audio_codec"), [("a.wmv", "wmv2", "wmav2"), ("a.avi", "mpeg4", "pcm_alaw")])
def test_audio_that_the_copy_cannot_hold_is_converted(name, codec, audio_codec, detector):
    path = write_video(name, codec, audio_codec, audio_seconds=1)
    summary = facetrain.detect_files(detector, path, "out", blur=True, draw=True)
    assert not summary.failed and summary.lost == {"audio codec (now AAC)": [name]}
    for directory in ("blurred", "drawn"):
        with av.open(f"out/{directory}/{name}.mkv") as container:
            frames = list(container.decode(audio=0))
        samples, sample_rate = np.hstack([frame.to_ndarray()[0] for frame in frames]), frames[0].sample_rate
        assert len(samples) / sample_rate == pytest.approx(1, abs=0.1)
        assert np.abs(np.fft.rfft(samples)).argmax() * sample_rate / len(samples) == pytest.approx(440, abs=3)


def test_videos_in_a_directory_are_found_by_their_content(detector):
    Path("in").mkdir()
    for name, codec in (("a.mxf", "mpeg2video"), ("a.h264", "libx264"), ("a.vob", "mpeg2video"), ("a.ts", "libx264")):
        write_video(f"in/{name}", codec)
    Path("in/a.ts").rename("in/recording")
    Path("in/script.ts").write_text("export {};")
    summary = facetrain.detect_files(detector, "in", "out", blur=True)
    assert not summary.failed and summary.faces == 12 and all(record["blurred"] for record in read_records("out"))
    assert [count_frames(path) for path in Path("out/blurred").iterdir()] == [3] * 4


def test_both_copies_keep_the_hdr_tags(detector):
    tags = {"color_primaries": 9, "color_trc": 16, "colorspace": 9, "color_range": 1}
    options = {"preset": "ultrafast", "x265-params": f"log-level=0:pools=1:{HDR10_PARAMETERS}"}
    path = write_video("a.mov", "libx265", options=options, pix_fmt="yuv420p10le", **tags)
    assert facetrain.detect_files(detector, path, "out", blur=True, draw=True).lost == {"bit depth above 8": ["a.mov"]}
    expected = decode_first_frame(path).side_data
    for directory in ("blurred", "drawn"):
        frame = decode_first_frame(f"out/{directory}/a.mov")
        assert {name: getattr(frame, name) for name in tags} == tags
        for name in ("MASTERING_DISPLAY_METADATA", "CONTENT_LIGHT_LEVEL"):
            assert bytes(frame.side_data[name]) == bytes(expected[name])


@pytest.mark.parametrize(
    ("name", "codec", "pixel_format"),
    [("a.mov", "qtrle", "argb"), ("a.mkv", "ffv1", "yuva420p"), ("a.webm", "libvpx-vp9", "yuva420p")],
)
def test_transparent_pixels_of_a_video_stay_hidden(name, codec, pixel_format, detector):
    image = np.dstack([IMAGE, np.full(IMAGE.shape[:2], 255, np.uint8)])
    image[96:, :, 3] = 0
    path = write_video(name, codec, image=image, pix_fmt=pixel_format)
    assert facetrain.detect_files(detector, path, "out", blur=True).lost == {"transparency": [name]}
    pixels = decode_first_frame(next(Path("out/blurred").iterdir())).to_ndarray(format="rgb24")
    assert np.abs(pixels[:90, :16].astype(int) - IMAGE[:90, :16]).mean() < 8
    # Blurring spreads the visible face over its margin; 4 rows more allow for chroma subsampling and coding.
    first_hidden_row = 4 + max(96, *(bottom for *_, bottom in read_records("out")[0]["blurred"]))
    assert first_hidden_row < 120 and pixels[first_hidden_row:].max() < 16


def test_borders_that_the_container_crops_stay_hidden(detector):
    content = write_video("a.mov", "libx264", sample_aspect_ratio=Fraction(1)).read_bytes()
    box_starts = [content.rindex(name) - 4 for name in (b"moov", b"trak", b"mdia", b"minf", b"stbl", b"stsd", b"avc1")]
    clean_aperture = struct.pack(">I4s8i", 40, b"clap", 96, 1, 112, 1, 0, 1, 0, 1)  # 96 x 112, centered
    edited, offset = bytearray(content), content.rindex(b"pasp") - 4
    edited[offset:offset] = clean_aperture
    for start in box_starts:
        edited[start : start + 4] = (int.from_bytes(content[start : start + 4]) + len(clean_aperture)).to_bytes(4)
    Path("a.mov").write_bytes(edited)
    assert facetrain.detect_files(detector, "a.mov", "out", blur=True).faces == 3
    pixels = decode_first_frame("out/blurred/a.mov").to_ndarray(format="rgb24")
    assert pixels.shape == (112, 96, 3) and np.abs(pixels[-12:].astype(int) - IMAGE[116:128, 16:112]).mean() < 8
