"""Search for the networks with the best AP for their latency on this machine.

  facetrain search --space blazeface --max_ratio 1 --trials 30 [budget=2m] [data=voc data.root=DIR]

KEY=VALUE are the overrides of `facetrain train`, for each candidate's run. Repeat the command to resume the study,
or run it concurrently to add a worker.
"""

import argparse
import shlex
from pathlib import Path

from facetrain.cli.arguments import parse_positive_integer, parse_size
from facetrain.core.file_io import name_full_disk
from facetrain.inference.backends.sessions import SESSIONS


def arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("overrides", nargs="*", metavar="KEY=VALUE")
    add("--space", default="blazeface", help="blazeface (default), kestrel, or a YAML file")
    add("--sampler", choices=("annealing", "pareto"), default="annealing", help="for AP alone, or for AP and latency")
    add("--trials", type=parse_positive_integer, default=30, help="total candidates to train; default: %(default)s")
    add("--max_ms", type=float, help="skip candidates with a higher latency, on one thread")
    add("--max_ratio", type=float, help="the same, as a multiple of the latency of the space's start")
    add("--max_mmacs", type=float, help="skip candidates with more millions of multiply-accumulates")
    add(
        "--size",
        type=parse_size,
        default=(480, 640),
        metavar="HxW",
        help="of the frame that is timed; default: 480x640",
    )
    add("--runtime", choices=SESSIONS, default="onnxruntime", help="default: %(default)s")
    add("--storage", metavar="URL", help="a database, for workers that share no directory; default: a file in OUTPUT")
    add("--seed", type=int, default=0, help="of the sampler")
    add("--output", type=Path, default=Path("output/search"), help="default: %(default)s")


def run(args: argparse.Namespace) -> None:
    from facetrain.search.report import format_pareto_front
    from facetrain.search.spaces import SearchSpace
    from facetrain.search.study import run_search
    from facetrain.search.trials import CostLimits

    space = SearchSpace.load(args.space)
    limits = CostLimits(args.size, args.runtime, args.max_ms, args.max_ratio, args.max_mmacs)
    with name_full_disk(args.output):
        study = run_search(
            space, limits, args.overrides, args.output, args.trials, args.sampler, args.storage, abs(args.seed)
        )
    print(format_pareto_front(study, space))
    print(f"The plot is {args.output / 'pareto.png'}. To train one in full:")
    best_trial = max(study.best_trials, key=lambda trial: trial.values[0])
    print(f"  facetrain train --config-dir {shlex.quote(str(args.output))} model=trial_{best_trial.number}")
