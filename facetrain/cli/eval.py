"""Score a model, or prediction files, on WIDER FACE, FDDB, CMU+MIT or your own labels."""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any

from facetrain.api.evaluation import evaluate_model
from facetrain.cli.arguments import parse_boolean, parse_fraction
from facetrain.datasets.formats.base import SPLIT_NAMES
from facetrain.evaluation.benchmarks.registry import MODES
from facetrain.evaluation.run_lookup import find_default_weights, read_model_name
from facetrain.loading import DEVICES, RUNTIMES

OPTION_PARSERS: dict[str, Callable[[str], Any]] = {
    "weights": Path,
    "data.root": Path,
    "data.classes": lambda text: [name.strip(" '\"") for name in text.strip("[]").split(",")],
    "data.label_orientation": str,
    "data.download": parse_boolean,
    "threshold": float,
    "inference.suppression": str,
    "inference.iou": float,
}


def arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-e", "--eval_mode", choices=MODES, default="widerface")
    add("-d", "--dataset_dir", type=Path, help="default: under dataset/, else in the cache, else downloaded")
    add("--split", choices=SPLIT_NAMES, help="default: unseen validation images; WIDER's test writes a submission")
    add("-f", "--output_eval", type=Path, default=Path("output/pred"), help="default: %(default)s")
    source = parser.add_mutually_exclusive_group()
    source.add_argument("-w", "--weights", type=Path, help="default: the newest run under output/, else kestrel")
    source.add_argument("--predictions", type=Path, help="score these files or a detections.jsonl, and run no model")
    add("-c", "--config", type=Path, help="a model's or a run's YAML: take the newest run of that model")
    keys = ", ".join(OPTION_PARSERS)
    add("-o", "--opt", type=parse_option, nargs="+", action="extend", default=[], metavar="KEY=VALUE", help=keys)
    scales = parser.add_mutually_exclusive_group()
    scales.add_argument("--size", help="native (default for benchmarks), auto (for your labels), 640 or 3x")
    scales.add_argument("--multi_scale", action="store_true", help="several scales and a flip, with box voting")
    add("--device", choices=DEVICES, default="auto")
    add("--runtime", choices=RUNTIMES, default="auto")
    add("--report", action="store_true", help="also write report.html: recall by group, missed faces, false positives")
    add(
        "--precision",
        type=parse_fraction,
        help="the precision that the report recommends a threshold for; default: 0.9",
    )
    add("--groups", type=Path, metavar="FILE.csv", help="report recall by these per-face labels too")
    add("--recall_threshold", type=float, metavar="T", help="of the recall by group; default: the model's threshold")


def parse_option(text: str) -> tuple[str, object]:
    key, _, value = text.partition("=")
    if key not in OPTION_PARSERS:
        raise argparse.ArgumentTypeError(f"{key!r} is not one of {', '.join(OPTION_PARSERS)}")
    return key, OPTION_PARSERS[key](value)


def run(args: argparse.Namespace) -> None:
    options = dict(args.opt)
    option_weights, option_root = options.pop("weights", None), options.pop("data.root", None)
    weights = args.weights or option_weights
    if args.config and not (weights or args.predictions):
        weights = find_default_weights(read_model_name(args.config))
    data_keys = [key for key in options if key.startswith("data.")]
    evaluate_model(
        weights,
        mode=args.eval_mode,
        dataset_directory=args.dataset_dir or option_root,
        split=args.split,
        predictions=args.predictions,
        output_directory=args.output_eval,
        size=args.size,
        multi_scale=args.multi_scale,
        device=args.device,
        runtime=args.runtime,
        data_options={key.removeprefix("data."): options[key] for key in data_keys},
        inference_options={key.removeprefix("inference."): options[key] for key in options if key not in data_keys},
        report=args.report or args.precision is not None,
        precision=args.precision,
        groups=args.groups,
        recall_threshold=args.recall_threshold,
        verbose=True,
    )
