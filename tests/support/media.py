"""Builders and readers for the tests of media."""

import json
from fractions import Fraction
from functools import cache
from itertools import count
from pathlib import Path

import av
import numpy as np
from PIL import Image
from support.helpers import PORTRAIT

import facetrain
from facetrain.core.image_io import read_image
from facetrain.core.image_ops import resize_image

NTSC_FRAME_RATE = Fraction(30000, 1001)
SMALL_PORTRAIT = Image.fromarray(np.array(Image.open(PORTRAIT).resize((128, 150))))
SCENE_PORTRAIT = resize_image(read_image(PORTRAIT), 0.4)


@cache
def load_detector():
    """The default model, shared between tests."""
    return facetrain.load(runtime="onnxruntime", threads=1)


def render_scene(index, width=320, height=240):
    """A portrait on a gray background, `index` pixels from the left edge."""
    image = np.full((height, width, 3), 90, np.uint8)
    image[:240, index : index + SCENE_PORTRAIT.shape[1]] = SCENE_PORTRAIT
    return image


def read_records(output_directory="output/detect"):
    return [json.loads(line) for line in Path(output_directory, "detections.jsonl").read_text().splitlines()]


def decode_images(path):
    with av.open(path) as container:
        return [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]


def write_clip(
    path,
    frames,
    codec="libx264",
    audio_codec="aac",
    turn_count=0,
    mirror=False,
    timestamps=None,
    pixel_format="yuv420p",
    **size,
):
    """`frames` is a list of images, or a count of `render_scene`'s.

    A player rotates the stored frames counter-clockwise by `turn_count` and mirrors them, which makes them upright.
    """
    images = [render_scene(index, **size) for index in range(frames)] if isinstance(frames, int) else frames
    images = [np.rot90(image[:, :: -1 if mirror else 1], -turn_count) for image in images]
    with av.open(path, "w") as container:
        container.metadata["location"] = container.metadata["title"] = "+48.8577+002.2950/"
        options = {"crf": "12", "preset": "superfast"} if codec == "libx264" else {"b": "3M"}
        video = container.add_stream(codec, NTSC_FRAME_RATE, options)
        video.cctx.height, video.cctx.width, video.cctx.pix_fmt = *images[0].shape[:2], pixel_format
        if turn_count or mirror:
            video.set_display_rotation(90 * turn_count, hflip=mirror)
        audio = container.add_stream(audio_codec, 48000, layout="mono") if audio_codec else None
        for pts, image in zip(timestamps or count(), images, strict=False):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(image), "rgb24")
            frame.pts = pts
            container.mux(video.encode(frame))
        container.mux(video.encode(None))
        if audio:
            tone = np.sin(np.arange(int(48000 * len(images) / NTSC_FRAME_RATE), dtype=np.float32) / 20)[None] / 2
            samples = av.AudioFrame.from_ndarray(tone, "flt", "mono")
            samples.sample_rate, samples.pts = 48000, 0
            container.mux(audio.encode(samples) + audio.encode(None))
    return Path(path)
