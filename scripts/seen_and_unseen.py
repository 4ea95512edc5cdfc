"""Compare a model's AP on its training images with its AP on validation images.

    python scripts/seen_and_unseen.py WIDER_DIR kestrel yunet_n_dynamic.onnx [--images 300]

A large gap means that the amount of data limits the model; a small one, that its capacity or its step count does.
"""

import argparse
from pathlib import Path

from facetrain.datasets.public.wider import WiderFace
from facetrain.evaluation.benchmarks.wider import WiderBenchmark
from facetrain.evaluation.evaluator import evaluate_detector
from facetrain.evaluation.reporting.tables import format_markdown_table
from facetrain.loading import find_artifact


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("wider", type=Path)
    parser.add_argument("weights", nargs="+")
    parser.add_argument("--images", type=int, default=300, help="of each group, evenly spaced")
    args = parser.parse_args()

    dataset = WiderFace(args.wider)
    train, val = dataset.read_samples("train"), dataset.read_samples("val")
    events = {sample.path.parent.name for sample in train}
    groups = {
        "Training images": train,
        "Validation, same events": [sample for sample in val if sample.path.parent.name in events],
        "Validation, other events": [sample for sample in val if sample.path.parent.name not in events],
    }
    backends, rows = [find_artifact(weights).open_backend(threads=1) for weights in args.weights], []
    for name, samples in groups.items():
        if samples:
            # The training images have no official subsets, so every face counts in all groups.
            benchmark = WiderBenchmark(dataset, samples[:: max(1, len(samples) // args.images)], official_truths={})
            aps = (
                evaluate_detector(benchmark.create_detector(backend), benchmark).score.overall for backend in backends
            )
            rows.append([name, *(f"{ap:.3f}" for ap in aps)])
    print(format_markdown_table(["AP over all faces", *(Path(weights).name for weights in args.weights)], rows))


if __name__ == "__main__":
    main()
