"""Time `facetrain detect` as whole processes, against loops over OpenCV's `FaceDetectorYN`.

    python scripts/time_detect.py WIDER_DIR face_detection_yunet_2023mar.onnx [--only start|images|track|blur]

The videos are 1080p at 30 frames per second: five moving faces, and a pan over a crowd. OpenCV's rate excludes its
start, so that it can be timed on a subset. "Kept" compares `--track` with `--track --search_interval 0`: it is the
fraction of the latter's faces above the threshold that the former also reports, at an IoU of at least 0.5.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import cv2
import numpy as np
from synthetic_video import Scene, read_face_sprites, write_video

import facetrain
from facetrain.core.boxes import compute_iou
from facetrain.core.image_io import read_image
from facetrain.evaluation.profiling.latency import describe_hardware
from facetrain.evaluation.reporting.tables import format_markdown_table

JOBS = ("start", "images", "track", "blur")
CLIP_FRAMES = 150


def time_command(*arguments: object) -> float:
    start_time = time.perf_counter()
    subprocess.run(
        [sys.executable, "-m", "facetrain", "detect", *map(str, arguments)], stdout=subprocess.DEVNULL, check=True
    )
    return time.perf_counter() - start_time


def measure_opencv_rate(model_path: Path, images: Iterator[np.ndarray | None]) -> float:
    """Images per second, decoding included."""
    detector, image_count, start_time = (
        cv2.FaceDetectorYN.create(str(model_path), "", (320, 320)),
        0,
        time.perf_counter(),
    )
    for image in images:
        assert image is not None
        detector.setInputSize(image.shape[1::-1])
        detector.detect(image)
        image_count += 1
    return image_count / (time.perf_counter() - start_time)


def read_opencv_frames(path: Path) -> Iterator[np.ndarray]:
    capture = cv2.VideoCapture(str(path))
    return (capture.read()[1] for _ in range(CLIP_FRAMES))


def read_boxes(output_directory: Path, min_score: float) -> list[np.ndarray]:
    records = map(json.loads, (output_directory / "detections.jsonl").read_text().splitlines())
    return [
        np.array([face["box"] for face in record["faces"] if face["score"] >= min_score]).reshape(-1, 4)
        for record in records
    ]


def write_videos(wider_directory: Path, crowd_path: Path, directory: Path, repeat_count: int) -> list[Path]:
    paths = [directory / "five_faces.mp4", directory / "crowd.mp4"]
    scene = Scene(read_face_sprites(wider_directory, 5), 1920, 1080, seed=0)
    write_video(paths[0], map(scene.render_frame, range(CLIP_FRAMES)), repeat_count)
    crowd = cv2.resize(read_image(crowd_path), (1920 + 2 * CLIP_FRAMES, 1080))
    write_video(paths[1], (crowd[:, 2 * index : 2 * index + 1920] for index in range(CLIP_FRAMES)), repeat_count)
    return paths


def format_row(job_name: str, rate: float, opencv_rate: float, note: str = "") -> list[str]:
    return [job_name, f"{rate:.1f}/s{note}", f"{opencv_rate:.1f}/s", f"{rate / opencv_rate:.1f}x"]


def time_tracking(path: Path, frame_count: int, model_path: Path, directory: Path) -> list[list[str]]:
    opencv_rate = measure_opencv_rate(model_path, read_opencv_frames(path))
    rate = frame_count / time_command(path, "--track", "--output", directory / "regions")
    full_rate = frame_count / time_command(path, "--track", "--search_interval", 0, "--output", directory / "full")
    pairs = zip(
        read_boxes(directory / "full", facetrain.load().threshold), read_boxes(directory / "regions", 0), strict=True
    )
    ious = np.concatenate([compute_iou(expected, actual).max(axis=1, initial=0) for expected, actual in pairs])
    return [
        format_row(f"{path.stem}, --track", rate, opencv_rate, f", kept {(ious >= 0.5).mean():.2%} of {len(ious)}"),
        format_row(f"{path.stem}, --track --search_interval 0", full_rate, opencv_rate),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("wider", type=Path)
    parser.add_argument("yunet", type=Path)
    parser.add_argument("--only", nargs="+", choices=JOBS, default=JOBS)
    parser.add_argument("--repeats", type=int, default=4, help="of the five-second clips")
    parser.add_argument("--opencv_step", type=int, default=1, help="time OpenCV on every Nth image")
    args = parser.parse_args()

    image_directory, rows = args.wider / "WIDER_val" / "images", []
    image_paths, frame_count = sorted(image_directory.rglob("*.jpg")), args.repeats * CLIP_FRAMES
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        if "start" in args.only:
            seconds = statistics.median(time_command(image_paths[0], "--output", directory) for _ in range(7))
            rows.append(["One image", f"{seconds:.2f} s", "", ""])
        if "images" in args.only:
            opencv_rate = measure_opencv_rate(
                args.yunet, (cv2.imread(path) for path in image_paths[:: args.opencv_step])
            )
            rate = len(image_paths) / time_command(image_directory, "--output", directory)
            rows.append(format_row(f"{len(image_paths)} images", rate, opencv_rate))
        has_video_job = "track" in args.only or "blur" in args.only
        for path in write_videos(args.wider, image_paths[0], directory, args.repeats) if has_video_job else ():
            if "track" in args.only:
                rows += time_tracking(path, frame_count, args.yunet, directory)
            if "blur" in args.only:
                rate = frame_count / time_command(path, "--blur", "--output", directory)
                rows.append([f"{path.stem}, --blur", f"{rate:.1f}/s", "", ""])
    print(format_markdown_table(["Job", "facetrain", "OpenCV", "Ratio"], rows), describe_hardware(), sep="\n")


if __name__ == "__main__":
    main()
