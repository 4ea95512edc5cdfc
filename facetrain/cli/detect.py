"""Detect the faces in images, videos and streams. Writes OUTPUT/detections.jsonl, with a line per image or frame."""

import argparse
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path
from typing import get_args

from facetrain.cli.arguments import parse_positive_integer
from facetrain.core.allocator import keep_freed_memory
from facetrain.core.errors import FacetrainError
from facetrain.core.parallel import get_cpu_count
from facetrain.inference.backend_detector import BackendDetector
from facetrain.inference.tta.rotation import Rotations
from facetrain.loading import DEVICES, RUNTIMES, find_artifact, load
from facetrain.media.blur import BlurShape, BlurStyle
from facetrain.media.jobs.inputs import Input, find_inputs
from facetrain.media.jobs.options import ALIGNED, BLURRED, CONTACT_SHEET_NAME, CROPS, DRAWN, RECORDS_NAME, JobOptions
from facetrain.media.jobs.run import run_job
from facetrain.media.jobs.summary import JobSummary
from facetrain.media.sources import Stream
from facetrain.storage.model_zoo import find_most_accurate_model

MAX_REUSED_BYTES = 64 << 20  # more than a 4K frame takes
MAX_LISTED_FILES = 10  # of those without faces; blurring lists them all, as each may show a face that was missed


def arguments(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(**{option.name: option.default for option in fields(JobOptions)})
    parser.add_argument(
        "sources",
        nargs="+",
        metavar="SOURCE",
        help="an image, video, directory, pattern ('a/**/*.jpg'), camera index, RTSP or HTTP URL, or - for stdin",
    )
    add = parser.add_argument_group("outputs").add_argument
    add("--output", type=Path, default=Path("output/detect"), help="default: %(default)s")
    add("--draw", action="store_true", help=f"write copies with the faces drawn to OUTPUT/{DRAWN}")
    add("--crop", action="store_true", help=f"write a square crop of each face to OUTPUT/{CROPS}")
    add("--align", action="store_true", help=f"write a five-point aligned crop of each face to OUTPUT/{ALIGNED}")
    add(
        "--max_faces",
        type=parse_positive_integer,
        metavar="N",
        help="report only the best N faces of each image or frame",
    )
    add("--crop_size", type=parse_positive_integer, metavar="PIXELS", help="default: %(default)s")
    add("--margin", type=float, help="of a crop, as a fraction of the box; default: %(default)s")
    add("--align_size", type=parse_positive_integer, metavar="PIXELS", help="default: %(default)s")

    add = parser.add_argument_group("blurring").add_argument
    add("--blur", action="store_true", help=f"write copies with every face covered to OUTPUT/{BLURRED}")
    add("--blur_style", choices=get_args(BlurStyle), help="default: %(default)s")
    add("--blur_shape", choices=get_args(BlurShape), help="default: %(default)s")
    add("--contact_sheet", action="store_true", help=f"show what was covered, unblurred, in {CONTACT_SHEET_NAME}")
    add("--labels", metavar="PATH", help=f"take the boxes from labels or from a {RECORDS_NAME}, and run no detector")

    add = parser.add_argument_group("video").add_argument
    add("--track", action="store_true", help="give each face a track_id; crops are then the best of each track")
    add(
        "--search_interval",
        type=float,
        metavar="SECONDS",
        help="between the full-frame searches of --track; default: %(default)s",
    )
    add("--mute", action="store_true", help="omit the audio from copies")
    add("--live", action=argparse.BooleanOptionalAction, help="drop late frames and reconnect; default: by the source")
    add("--reconnect_timeout", type=float, metavar="SECONDS", help="for a lost live source; default: %(default)s")

    add = parser.add_argument_group("detector").add_argument
    add("-w", "--weights", type=Path, help="a model name, run or file; default: kestrel, and kestrel_large to blur")
    add("--threshold", type=float, help="the minimum score to report; default: that stored with the model")
    add("--size", default="auto", help="auto (default), native, the longer side in pixels (640) or a factor (3x)")
    add(
        "--rotations",
        type=parse_rotations,
        nargs="?",
        const=True,
        metavar="VIEWS",
        help="detect faces at any angle: a number of views (8 if omitted), or angles such as 0,90,270",
    )
    add("--device", choices=DEVICES, default="auto")
    add("--runtime", choices=RUNTIMES, default="auto")


def parse_rotations(text: str) -> Rotations:
    return [float(angle) for angle in text.split(",") if angle] if "," in text else int(text)


def run(args: argparse.Namespace) -> None:
    options = JobOptions(**{option.name: getattr(args, option.name) for option in fields(JobOptions)})
    inputs = find_inputs(args.sources, args.output, options.directory_names)
    detector = _load_detector(args, inputs) if options.labels is None else None
    keep_freed_memory(MAX_REUSED_BYTES)
    summary = run_job(detector, inputs, args.output, options)
    _print_summary(summary, args.output, options, len(inputs))
    if summary.failed:
        unsupported = f" ({len(summary.unsupported)} unsupported)" if summary.unsupported else ""
        raise FacetrainError(f"{len(summary.failed)} of {len(inputs)} inputs failed{unsupported}; they are named above")
    if summary.is_interrupted:
        raise KeyboardInterrupt


def _load_detector(args: argparse.Namespace, inputs: Sequence[Input]) -> BackendDetector:
    """One thread per frame gives the highest throughput, and many threads on one frame the lowest latency."""
    weights = args.weights or (find_most_accurate_model() if args.blur else None)
    artifact = find_artifact(weights, args.runtime, args.device)
    streams = [job_input.source for job_input in inputs if isinstance(job_input.source, Stream)]
    may_be_live = any(stream.kind != "stdin" if args.live is None else args.live for stream in streams)
    if artifact.uses_torch:
        threads = None
    elif may_be_live:
        threads = max(1, get_cpu_count() - 1)  # one core decodes
    else:
        threads = 1 if any(job_input.is_video for job_input in inputs) else max(1, get_cpu_count() // len(inputs))
    settings = {name: getattr(args, name) for name in ("threshold", "size", "device", "runtime", "rotations")}
    detector = load(artifact.path, threads=threads, **settings)
    demo_note = ", which was trained on demo data" if detector.spec.origin.get("demo") else ""
    print(f"Detecting on {detector.protocol['runtime']} with {artifact.path}{demo_note}", flush=True)
    return detector


def _print_summary(summary: JobSummary, output_directory: Path, options: JobOptions, input_count: int) -> None:
    frames = f" and {summary.frames} frames" if summary.frames else ""
    dropped = f" ({summary.dropped_frames} late frames dropped)" if summary.dropped_frames else ""
    print(f"{summary.faces} faces in {summary.images} images{frames}{dropped}: {output_directory / RECORDS_NAME}")
    if names := options.directory_names + [CONTACT_SHEET_NAME] * options.contact_sheet:
        print("Outputs are in", ", ".join(str(output_directory / name) for name in names))
    if summary.without_faces:
        listed_paths = summary.without_faces[: None if options.blur else MAX_LISTED_FILES]
        print(f"No face was found in {len(summary.without_faces)} of {input_count} inputs:", *listed_paths, sep="\n  ")
        if remaining_count := len(summary.without_faces) - len(listed_paths):
            print(f"  and {remaining_count} more")
