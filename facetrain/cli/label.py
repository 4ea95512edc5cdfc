"""Label images with a model. Writes a data set to correct in a labeling tool, with copies of the images."""

import argparse
import sys
from pathlib import Path

from facetrain.core.errors import FacetrainError
from facetrain.datasets.writers import LABEL_WRITERS
from facetrain.labeling.auto_label import REVIEW_FILE, label_images

MAX_LISTED_IMAGES = 10


def arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("paths", type=Path, nargs="+", metavar="PATH", help="images, directories, or patterns such as 'a/**/*.jpg'")
    add("--format", choices=LABEL_WRITERS, default="coco", help="default: %(default)s")
    add("--output", type=Path, default=Path("output/label"), help="a new or empty directory; default: %(default)s")
    add("-w", "--weights", type=Path, help="a model's name, run directory or file; default: the most accurate bundled")
    add("--threshold", type=float, help="the minimum score of a label; default: the model's own")
    add("--size", default="auto", help="auto (default), native, a long side (640) or a factor (3x)")
    add("--no_landmarks", action="store_true", help="write boxes only, as YOLO detection tools expect")


def run(args: argparse.Namespace) -> None:
    options = {"threshold": args.threshold, "size": args.size, "landmarks": not args.no_landmarks}
    result = label_images(args.paths, args.output, args.format, args.weights, **options)
    face_count = sum(entry.face_count for entry in result.review)
    print(f"Wrote {len(result.review)} images with {face_count} faces to {result.directory}, as {args.format}.")
    print(f"{result.description}. Review these first; {result.directory / REVIEW_FILE} ranks all:")
    for entry in result.review[:MAX_LISTED_IMAGES]:
        print(f"  {entry.image}: {entry.face_count} faces, {entry.candidate_count} candidates under the threshold")
    for problem in result.problems:
        print(problem, file=sys.stderr)
    if result.problems:
        raise FacetrainError(f"{len(result.problems)} files were skipped; the other images are labeled")
