"""Time the released MTCNN against facenet-pytorch's, interleaved in one process, with the same settings and threads.

pip install --no-deps facenet-pytorch requests  # its pins would replace torch
python scripts/time_mtcnn.py WEIGHTS_DIR IMAGE_DIR [--threads 1] [--photos 40]
"""

import argparse
import time
from collections import Counter
from pathlib import Path

import torch
from facenet_pytorch import MTCNN

import facetrain
from facetrain.core.image_io import read_image
from facetrain.evaluation.profiling.latency import describe_hardware
from facetrain.evaluation.reporting.tables import format_markdown_table

PEER = "facenet-pytorch"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("weights", type=Path)
    parser.add_argument("image_directory", type=Path)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--photos", type=int, default=40, help="the number of images, evenly spaced")
    args = parser.parse_args()

    torch.set_num_threads(args.threads)
    peer = MTCNN(keep_all=True)
    detectors = {PEER: lambda image: [score for score in peer.detect(image)[1] if score]} | {
        f"facetrain, {runtime}": facetrain.load(args.weights, threads=args.threads, runtime=runtime, device="cpu")
        for runtime in ("torch", "onnxruntime")
    }
    paths = sorted(args.image_directory.rglob("*.jpg"))
    images = [read_image(path) for path in paths[:: max(1, len(paths) // args.photos)][: args.photos]]
    for detect in detectors.values():
        detect(images[0])
    seconds, face_counts = dict.fromkeys(detectors, 0.0), Counter[str]()
    for image in images:
        for name, detect in detectors.items():
            start_time = time.perf_counter()
            face_counts[name] += len(detect(image))
            seconds[name] += time.perf_counter() - start_time
    rows = [
        [name, f"{1000 * total / len(images):.0f}", f"{seconds[PEER] / total:.1f}x", str(face_counts[name])]
        for name, total in seconds.items()
    ]
    print(format_markdown_table(["MTCNN", "ms per image", "Speed", "Faces"], rows), describe_hardware(), sep="\n")


if __name__ == "__main__":
    main()
