"""Export a checkpoint for ONNX Runtime, ncnn or LiteRT. The result is run and compared with it before it is written.

With -d, the export is also scored on each installed runtime, and records those that keep its AP.
"""

import argparse
from pathlib import Path

from facetrain.api.export import export_model
from facetrain.cli.arguments import parse_size
from facetrain.evaluation.benchmarks.registry import TRAINABLE_MODES
from facetrain.export.options import SUFFIXES


def arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-w", "--weights", type=Path, help="default: the newest finished run under output/, else kestrel")
    add("--output", dest="output_path", type=Path, metavar="PATH", help="default: a new path beside the checkpoint")
    add("--format", choices=SUFFIXES, default="onnx", help="default: %(default)s")
    profile = parser.add_mutually_exclusive_group()
    profile.add_argument(
        "--size", type=parse_size, metavar="HxW", help="a static input size; default: any, or else 480x640"
    )
    profile.add_argument("--opencv", action="store_true", help="the layout that cv2.FaceDetectorYN loads")
    add("--nms", action="store_true", help="put thresholding and NMS in the ONNX graph")
    add("--threshold", type=float, metavar="T", help="the minimum score to store; default: the model's")
    add("--int8", action="store_true", help="quantize, calibrating on the training images of -d")
    add(
        "-d",
        "--dataset_dir",
        dest="dataset_directory",
        type=Path,
        metavar="DIR",
        help="labeled images, to measure AP on",
    )
    add("-e", "--eval_mode", dest="mode", choices=TRAINABLE_MODES, help="their format; default: detected")
    add("--classes", nargs="+", metavar="NAME", help="those of their classes that are faces; default: all")
    add("--label_orientation", choices=("displayed", "stored"), help="of their labels, for images with EXIF rotation")


def run(args: argparse.Namespace) -> None:
    export_model(**vars(args))
