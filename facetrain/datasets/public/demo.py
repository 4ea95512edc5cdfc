"""A small set that needs no download: scikit-image's face and non-face patches pasted on its photographs."""

import tempfile
from pathlib import Path

import cv2
import numpy as np

from facetrain.core.boxes import compute_intersections
from facetrain.core.errors import FacetrainError
from facetrain.core.file_io import write_file
from facetrain.core.image_io import get_sample_image_path, read_image, write_image
from facetrain.datasets.cache import get_cache_directory
from facetrain.datasets.public.wider import DEMO_MARKER, WiderFace

SCENE_COUNTS = {"train": 240, "val": 40}
WIDTH, HEIGHT = 320, 256
FACE_SIZE_RANGE = (18, 110)
BACKGROUNDS = (
    "brick.png",
    "chelsea.png",
    "coffee.png",
    "coins.png",
    "grass.png",
    "gravel.png",
    "hubble_deep_field.jpg",
    "motorcycle_left.png",
    "rocket.jpg",
)


class Demo(WiderFace):
    """Composed on first use, in `root` or in the cache, and then read as any directory in WIDER's layout."""

    def __init__(self, root: str | Path | None = None, download: bool = True) -> None:
        directory = Path(root).expanduser() if root else get_cache_directory() / "demo"
        if not (directory / DEMO_MARKER).exists():
            write_demo(directory)
        super().__init__(directory, download=False)


def write_demo(directory: Path) -> None:
    """Compose the scenes. No face of the validation split is in the training split."""
    if directory.exists() and any(directory.iterdir()):
        raise FacetrainError(f"{directory} contains other files; give data=demo a new or empty data.root")
    patches = (np.load(get_sample_image_path("lfw_subset.npy")) * 255).astype(
        np.float32
    )  # 100 faces, then 100 non-faces
    backgrounds = [read_image(get_sample_image_path(name)) for name in BACKGROUNDS]
    directory.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(".part", ".demo.", directory.parent) as staging_directory:
        root, rng = Path(staging_directory) / "demo", np.random.default_rng(0)
        (root / "wider_face_split").mkdir(parents=True)
        for split, patch_range in (("train", slice(80)), ("val", slice(80, 100))):
            lines = []
            for index in range(SCENE_COUNTS[split]):
                scene, boxes = _compose_scene(backgrounds, patches[:100][patch_range], patches[100:][patch_range], rng)
                name = f"demo/{split}_{index:03}.jpg"
                write_image(root / f"WIDER_{split}" / "images" / name, scene)
                lines += [name, str(len(boxes)), *(f"{x} {y} {size} {size} 0 0 0 0 0 0" for x, y, size in boxes)]
            write_file(root / "wider_face_split" / f"wider_face_{split}_bbx_gt.txt", "\n".join(lines) + "\n")
        write_file(root / DEMO_MARKER, "Scenes that facetrain composed from scikit-image's pictures. Not WIDER FACE.\n")
        if not (directory / DEMO_MARKER).exists():  # another process may have been faster
            root.replace(directory)


def _compose_scene(
    backgrounds: list[np.ndarray], faces: np.ndarray, non_faces: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, list[tuple[int, int, int]]]:
    """Return an image and `(x, y, size)` of each face. Non-faces are blended in the same way, so a seam is no cue."""
    background = backgrounds[rng.integers(len(backgrounds))]
    height, width = (np.array(background.shape[:2]) * rng.uniform(0.5, 1)).astype(int)
    top, left = rng.integers(background.shape[0] - height + 1), rng.integers(background.shape[1] - width + 1)
    scene = cv2.resize(background[top : top + height, left : left + width], (WIDTH, HEIGHT)).astype(np.float32)
    occupied_boxes, face_boxes = np.zeros((0, 4)), []
    for _ in range(rng.integers(4, 10)):
        size = int(np.exp(rng.uniform(*np.log(FACE_SIZE_RANGE))))
        x, y = int(rng.integers(WIDTH - size)), int(rng.integers(HEIGHT - size))
        box = np.array([[x, y, x + size, y + size]])
        if compute_intersections(box, occupied_boxes).any():
            continue
        is_face = rng.random() < 0.65
        patch = cv2.resize(rng.choice(faces if is_face else non_faces), (size, size), interpolation=cv2.INTER_CUBIC)
        tint = np.array([1, 1, 1]) + rng.random() * np.array([0.25, -0.05, -0.2])
        ramp = np.minimum(1, np.minimum(np.arange(size) + 1, np.arange(size, 0, -1)) / (0.12 * size))
        region = scene[y : y + size, x : x + size]
        region += np.outer(ramp, ramp)[..., None] * (patch[..., None] * tint - region)
        occupied_boxes = np.concatenate([occupied_boxes, box])
        face_boxes += [(x, y, size)] * is_face
    return scene.clip(0, 255).astype(np.uint8), face_boxes
