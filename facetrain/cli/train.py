"""Train a detector, then score and export it.

  model=kestrel [data=wider_face|demo|retinaface|coco|yolo|voc|cvat|labelme|label_studio|open_images|csv|face_crops]
                [data.root=DIR] [data.download=false] [data.multi_class=true]
                [budget=90s|5m|2h | steps=N] [seed=0] [run_dir=DIR] [init=WEIGHTS] [teacher=WEIGHTS]
                [experiment=NAME] [logger=tensorboard|wandb] [trainer=ddp]
  resume=RUN_DIR

Any key of the config can be overridden in Hydra's syntax; --cfg prints them all.
"""

import argparse

import yaml

from facetrain.cli.arguments import add_config_arguments
from facetrain.core.errors import FacetrainError
from facetrain.training.api import train_model


def arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    parser.add_argument("--from_run", metavar="RUN_DIR", help="start a new run with the config of this one")
    parser.add_argument("-m", "--multirun", action="store_true", help="sweep, as in: -m seed=0,1 model=kestrel,yunet")
    parser.add_argument("--cfg", action="store_true", help="print the composed config, and do not train")


def run(args: argparse.Namespace) -> None:
    overrides = [*args.overrides, f"from_run={args.from_run}"] if args.from_run else args.overrides
    if (args.cfg or args.multirun) and any(override.startswith("resume=") for override in overrides):
        raise FacetrainError("resume= takes neither --cfg nor -m; to resume a sweep, repeat its command")
    if args.cfg:
        from facetrain.training.config_resolution import resolve_config

        print(yaml.safe_dump(resolve_config(overrides, args.config_dir), sort_keys=False, allow_unicode=True), end="")
    elif args.multirun:
        from facetrain.training.sweep import run_sweep

        run_sweep(overrides, args.config_dir)
    else:
        train_model(overrides, config_directories=args.config_dir)
