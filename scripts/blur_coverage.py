"""Measure what `detect --blur` leaves of WIDER's faces, and how much background it destroys.

    python scripts/blur_coverage.py WIDER_DIR [--offset 4] [--deface EXECUTABLE] [ARGUMENTS OF detect]

It takes 200 evenly spaced validation images, as PNG. The search's views were chosen on offsets 0 and 8.
A face of the Hard set with both sides of 32 pixels or more survives if the fine detail of its box in the copy
correlates by over 0.5 with that in the source. Background is what lies outside every labelled box expanded by half
its size on each side; a pixel of it is destroyed if it has changed.
"""

import argparse
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np
from runs import run_facetrain

from facetrain.core.boxes import compute_box_sizes
from facetrain.core.image_io import read_image, write_image
from facetrain.datasets.public.wider_subsets import GroundTruth
from facetrain.evaluation.benchmarks.wider import WiderBenchmark
from facetrain.evaluation.reporting.tables import format_markdown_table
from facetrain.media.blur import expand_boxes

IMAGE_COUNT, MIN_FACE_SIZE, MAX_CORRELATION, BACKGROUND_MARGIN = 200, 32, 0.5, 0.5


def convert_to_slices(box: np.ndarray) -> tuple[slice, slice]:
    left, top, right, bottom = box.clip(0).round().astype(int)
    return slice(top, bottom), slice(left, right)


def extract_detail(face: np.ndarray) -> np.ndarray:
    """The high frequencies of a face at 32 x 32 pixels."""
    gray = cv2.resize(cv2.cvtColor(face, cv2.COLOR_RGB2GRAY).astype(np.float32), (32, 32), interpolation=cv2.INTER_AREA)
    return (gray - cv2.GaussianBlur(gray, (0, 0), 1.5)).ravel()


def measure_image(source: np.ndarray, copy: np.ndarray, truth: GroundTruth) -> list[int]:
    """The counts of surviving faces, faces, destroyed background pixels and background pixels."""
    regions = list(
        map(
            convert_to_slices,
            truth.boxes[truth.counted[-1] & (compute_box_sizes(truth.boxes).min(axis=1) >= MIN_FACE_SIZE)],
        )
    )
    details = ((extract_detail(source[region]), extract_detail(copy[region])) for region in regions)
    survivor_count = sum(a @ b > MAX_CORRELATION * np.linalg.norm(a) * np.linalg.norm(b) for a, b in details)
    is_background = np.ones(source.shape[:2], bool)
    for box in expand_boxes(truth.boxes, BACKGROUND_MARGIN):
        is_background[convert_to_slices(box)] = False
    return [survivor_count, len(regions), ((source != copy).any(axis=2) & is_background).sum(), is_background.sum()]


def measure_copies(sources: Sequence[Path], copies: Sequence[Path], truths: Sequence[GroundTruth]) -> list[str]:
    counts = map(measure_image, map(read_image, sources), map(read_image, copies), truths)
    survivor_count, face_count, destroyed_count, pixel_count = np.sum(list(counts), axis=0)
    faces = f"{survivor_count} of {face_count}: {survivor_count / face_count:.1%}"
    return [faces, f"{destroyed_count / pixel_count:.1%}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("wider", type=Path)
    parser.add_argument("--offset", type=int, default=4, help="the index of the first image")
    parser.add_argument("--deface", help="also measure this executable of deface, with its defaults")
    args, detect_arguments = parser.parse_known_args()

    benchmark = WiderBenchmark.open(args.wider, images=True)
    indices = range(args.offset, len(benchmark.samples), len(benchmark.samples) // IMAGE_COUNT)[:IMAGE_COUNT]
    truths = [benchmark.truths[index] for index in indices]
    with tempfile.TemporaryDirectory() as directory:
        sources = [Path(directory, "images", f"{index}.png") for index in indices]
        for index, path in zip(indices, sources, strict=True):
            write_image(path, read_image(benchmark.samples[index].path))
        run_facetrain("detect", sources[0].parent, "--blur", "--output", Path(directory, "output"), *detect_arguments)
        copies = {"facetrain": [Path(directory, "output", "blurred", path.name) for path in sources]}
        if args.deface:
            subprocess.run([args.deface, *sources], check=True, capture_output=True)
            copies["deface"] = [path.with_stem(f"{path.stem}_anonymized") for path in sources]
        rows = [[name, *measure_copies(sources, paths, truths)] for name, paths in copies.items()]
    print(format_markdown_table(["Tool", "Faces that survive", "Background destroyed"], rows))


if __name__ == "__main__":
    main()
