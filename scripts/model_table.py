"""Make the table of equal budgets in docs/models.md. Repeating an interrupted command resumes it.

    python scripts/model_table.py [--wider DIR] [--fddb DIR] [--jobs N] [MODEL ...]

With --jobs, that many models train at once, each pinned to its own subset of the cores (Linux only).
"""

import argparse
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from queue import SimpleQueue

from runs import complete_run, run_facetrain

from facetrain.core.parsing import read_json
from facetrain.evaluation.reporting.tables import format_markdown_table
from facetrain.storage.run_directory import RunDirectory

MODELS = [
    *("blazeface", "blazeface_lite", "blazeface_nas", "blazeface_nas_v2", "blazeface_fpn_ssh"),
    *("faceboxes", "faceboxes_paddle", "faceboxes_lite", "yunet", "yunet_s"),
    *("ssd", "retinanet", "yolov2", "faster_rcnn", "mtcnn"),
    *("sppnet", "fast_rcnn", "rfcn", "mask_rcnn", "overfeat", "yolov1", "rowley"),
]


def train_and_score(model: str, args: argparse.Namespace, cores: list[int] | None) -> None:
    run = args.output / model
    root = [f"data.root={args.wider}"] if args.wider else []
    complete_run(run, f"model={model}", f"budget={args.budget}", *root, cores=cores)
    if not RunDirectory(run / "fddb").is_finished:
        dataset = ["-d", args.fddb] if args.fddb else []
        run_facetrain("eval", "-e", "fddb", "-w", run, "-f", run / "fddb", *dataset, cores=cores)


def format_row(run: Path) -> list[str]:
    wider, fddb = (read_json(RunDirectory(directory).metrics) for directory in (run, run / "fddb"))
    ap = " / ".join(f"{wider[name]:.3f}" for name in ("easy", "medium", "hard"))
    return [run.name, f"{wider['training']['steps']:,}", ap, f"{fddb['dist_roc']:.3f} / {fddb['cont_roc']:.3f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--wider", type=Path)
    parser.add_argument("--fddb", type=Path)
    parser.add_argument("--budget", default="10m")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--output", type=Path, default=Path("output/model_table"))
    args = parser.parse_args()

    free_core_sets: SimpleQueue[list[int] | None] = SimpleQueue()
    for job in range(args.jobs):
        free_core_sets.put(sorted(os.sched_getaffinity(0))[job :: args.jobs] if args.jobs > 1 else None)

    def run_job(model: str) -> None:
        cores = free_core_sets.get()
        try:
            train_and_score(model, args, cores)
        finally:
            free_core_sets.put(cores)

    with ThreadPoolExecutor(args.jobs) as pool:
        list(pool.map(run_job, args.models))
    runs = [args.output / model for model in args.models]
    run_facetrain("benchmark", *runs, "--output", args.output)
    header = ["Model", "Steps", "WIDER E / M / H", "FDDB discrete / continuous"]
    print(format_markdown_table(header, list(map(format_row, runs))))


if __name__ == "__main__":
    main()
