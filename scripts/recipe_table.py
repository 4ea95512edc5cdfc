"""Ablate each part of kestrel's recipe at an equal budget. Repeating an interrupted command resumes it.

    python scripts/recipe_table.py yunet_n.pth [--output DIR] [budget=2m] [OVERRIDE ...]

Each run is scored on a held-out tenth of the training images, so the table does not depend on the validation set.
"""

import argparse
from pathlib import Path

from runs import complete_run

from facetrain.core.parsing import read_json
from facetrain.evaluation.reporting.tables import format_markdown_table
from facetrain.storage.run_directory import RunDirectory


def list_ablations(teacher: Path) -> dict[str, list[str]]:
    return {
        "None": [],
        "None, another seed": ["seed=1"],
        "No second stage": ["model=kestrel_lite"],
        "No second pass": ["model.second_pass=null"],
        "Single crops, not mosaics": ["augment=face_windows"],
        "SGD, not Muon": ["optim=sgd", "optim.schedule.warmup_steps=40", "optim.optimizer.lr=0.02"],
        "Plain SimOTA": ["assigner=simota"],
        "Plain quality focal loss": ["class_loss=quality_focal"],
        "No landmarks or rotated crops": ["landmarks=false", "augment.max_rotation_degrees=0"],
        "YuNet-n as a teacher": [f"teacher={teacher}"],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("teacher", type=Path)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--output", type=Path, default=Path("output/recipe_table"))
    args, rows = parser.parse_intermixed_args(), []
    for name, overrides in list_ablations(args.teacher).items():
        run = args.output / name.lower().replace(",", "").replace(" ", "_")
        complete_run(run, "model=kestrel", "budget=2m", "hold_out=true", *args.overrides, *overrides)
        metrics = read_json(RunDirectory(run).metrics)
        rows.append([name, f"{metrics['training']['steps']:,}", f"{metrics['ap_all']:.3f}"])
    print(format_markdown_table(["Change", "Steps", "AP"], rows))


if __name__ == "__main__":
    main()
