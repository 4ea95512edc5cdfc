"""Train the shipped model, and put its files into the package. Stop it at any time: run again, it carries on.

    python scripts/ship_kestrel.py WIDER_DIR yunet_n.pth [--run_dir DIR]

WIDER_DIR needs RetinaFace's landmark labels. The int8 file is checked on OpenVINO, so install that extra.
"""

import argparse
from pathlib import Path

from bundle_model import bundle_model
from runs import complete_run


def rounds(teacher: Path) -> list[list[str]]:
    """The overrides of each round. It starts from the weights of the one before."""
    taught = ["experiment=kestrel_lite_taught", f"teacher={teacher}"]
    doubled = "augment.batches=[{side:384,images:8,tiles:[2,3,3,4]}]"  # what two processes make of the recipe's
    last = ["experiment=kestrel_shipped", doubled, "augment.face_count_exponent=0.18"]
    return [
        [*taught, "steps=20000"],
        [*taught, "steps=18000", "init_rate=0.7"],
        ["experiment=kestrel_shipped", "steps=25120", "init_rate=0.15", "optim.roi_lr_scale=4"],
        [*last, "steps=27002", "init_rate=0.45", "optim.roi_lr_scale=1.5"],
        ["experiment=kestrel_robust", "steps=18201", "init_rate=0.5"],
        ["experiment=kestrel_context", "steps=11426", "init_rate=0.5"],
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("wider", type=Path)
    parser.add_argument("teacher", type=Path)
    parser.add_argument("--run_dir", type=Path, default=Path("output/ship_kestrel"))
    args = parser.parse_args()

    for number, overrides in enumerate(rounds(args.teacher)):
        latest, start = args.run_dir / str(number), [f"init={args.run_dir / str(number - 1)}"] if number else []
        complete_run(
            latest, *overrides, *start, f"data.root={args.wider}", f"seed={number}", "optim.frozen_norm_fraction=0"
        )

    bundle_model("kestrel", latest, args.wider)


if __name__ == "__main__":
    main()
