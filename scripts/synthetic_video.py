"""Videos for the measurement scripts: real faces, moved along known paths."""

from collections.abc import Iterable
from pathlib import Path

import av
import cv2
import numpy as np

from facetrain.core.boxes import compute_box_sizes
from facetrain.core.image_io import get_sample_image_path, read_image
from facetrain.datasets.public.wider import WiderFace
from facetrain.media.crop import compute_square_window, warp_image

FRAME_RATE = 30
SPRITE_SIZE, SPRITE_MARGIN = 256, 0.2
MIN_SOURCE_FACE_SIZE = 120


def read_face_sprites(wider_directory: Path, count: int) -> list[np.ndarray]:
    """Square crops of `count` faces: every tenth of the large ones that are alone in a validation image."""
    samples = [sample for sample in WiderFace(wider_directory).read_samples("val", True) if len(sample.boxes) == 1]
    samples = [sample for sample in samples if compute_box_sizes(sample.boxes).min() >= MIN_SOURCE_FACE_SIZE]
    return [
        warp_image(
            read_image(sample.path), compute_square_window(sample.boxes[0], SPRITE_SIZE, SPRITE_MARGIN), SPRITE_SIZE
        )
        for sample in samples[::10][:count]
    ]


class Scene:
    """Faces that oscillate across a photograph, so that their paths cross and they occlude each other.

    Attributes:
        sizes: `[F]`, the longer side of each face in pixels.
    """

    def __init__(self, sprites: list[np.ndarray], width: int, height: int, seed: int) -> None:
        rng, self.extent = np.random.default_rng(seed), np.array([width, height])
        self.background = cv2.resize(read_image(get_sample_image_path("coffee.png")), (width, height))
        self.sizes = rng.uniform(0.08, 0.16, len(sprites)) * height
        self.frequencies = rng.uniform(0.03, 0.2, (len(sprites), 2))  # Hz
        self.phases = rng.uniform(0, 2 * np.pi, (len(sprites), 2))
        self.layers = []
        for sprite, size in zip(sprites, (self.sizes * (1 + 2 * SPRITE_MARGIN)).astype(int), strict=True):
            radii = np.hypot(*np.meshgrid(np.linspace(-1.2, 1.2, size), np.linspace(-1, 1, size)))
            opacity = np.clip((1 - radii) * 8, 0, 1).astype(np.float32)
            self.layers.append((cv2.resize(sprite, (size, size), interpolation=cv2.INTER_AREA), opacity))

    def compute_centers(self, frame_index: int) -> np.ndarray:
        """`[F, 2]`, in pixels."""
        amplitudes = self.extent / 2 - self.sizes[:, None]
        angles = 2 * np.pi * self.frequencies * frame_index / FRAME_RATE + self.phases
        return self.extent / 2 + amplitudes * np.sin(angles)

    def render_frame(self, frame_index: int, hidden_indices: Iterable[int] = ()) -> np.ndarray:
        image, centers = self.background.copy(), self.compute_centers(frame_index)
        for index in sorted(set(range(len(centers))) - set(hidden_indices)):
            sprite, opacity = self.layers[index]
            left, top = (centers[index] - len(sprite) / 2).round().astype(int)
            patch = image[top : top + len(sprite), left : left + len(sprite)]
            patch[:] = cv2.blendLinear(sprite, patch, opacity, 1 - opacity)
        return image


def write_video(path: Path, images: Iterable[np.ndarray], repeat_count: int = 1, tune: str = "film") -> None:
    """Encode `images` once, with grain, as H.264 at 0.13 bits per pixel, and write the packets `repeat_count` times."""
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", FRAME_RATE, {"preset": "veryfast", "tune": tune})
        packets, grain = [], None
        for index, image in enumerate(images):
            height, width, _ = image.shape
            if grain is None:
                grain = np.random.default_rng(0).integers(0, 8, (height + 64, width, 3), np.uint8)
                stream.cctx.width, stream.cctx.height, stream.cctx.bit_rate = width, height, 4 * width * height
            noisy_image: np.ndarray = cv2.add(image, grain[37 * index % 64 :][:height])
            packets += stream.encode(av.VideoFrame.from_ndarray(noisy_image, "rgb24"))
        packets += stream.encode(None)
        for offset in range(0, repeat_count * len(packets), len(packets)):
            for packet in packets:
                copy = av.Packet(bytes(packet))
                copy.pts, copy.dts = (packet.pts or 0) + offset, (packet.dts or 0) + offset
                copy.stream, copy.time_base, copy.is_keyframe = stream, packet.time_base, packet.is_keyframe
                container.mux(copy)
