"""Check a dataset before training on it. Takes the overrides of `facetrain train`:

facetrain inspect data=voc data.root=DIR [model=kestrel] [data.classes=[a,b]]
"""

import argparse
from pathlib import Path

from facetrain.cli.arguments import add_config_arguments
from facetrain.evaluation.reporting.tables import format_markdown_table
from facetrain.storage.output_directory import OutputDirectory

FILE_NAMES = ("inspection.json", "problems.txt", "sizes.png", "samples.jpg")
MAX_PRINTED_PROBLEMS = 20


def arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    parser.add_argument("--output", type=Path, default=Path("output/inspect"), help="default: %(default)s")


def run(args: argparse.Namespace) -> None:
    output = OutputDirectory(args.output, "inspect", FILE_NAMES)

    from facetrain.configuration.schema import parse_config
    from facetrain.training.config_resolution import resolve_config
    from facetrain.training.inspection import inspect_dataset

    inspection = inspect_dataset(parse_config(resolve_config(args.overrides, args.config_dir)))
    with output.stage_files() as directory:
        inspection.save(directory)

    summary = inspection.summary
    problems, splits = summary["problems"], summary["splits"]
    count_keys = [key for key in splits["train"] if key != "sizes"]
    count_rows = [[name, *(f"{split[key]:,}" for key in count_keys)] for name, split in splits.items()]
    print(format_markdown_table(["Split", *count_keys], count_rows))
    size_rows = [
        [name, *map("{:g}".format, split["sizes"].values())] for name, split in splits.items() if split["sizes"]
    ]
    print(format_markdown_table(["Face size, pixels", *map("{}%".format, splits["train"]["sizes"])], size_rows))
    for note in summary["notes"]:
        print(note)
    print(f"The priors of {summary['model']} reach {summary['reachable']:.1%} of the training faces at their own size.")
    heading = f"{len(problems)} images or labels are faulty" + ":" * bool(problems)
    print(heading, *problems[:MAX_PRINTED_PROBLEMS], sep="\n  ")
    print(
        f"In {args.output}: problems.txt, sizes.png, and samples.jpg, which shows augmented training crops"
        f"{output.describe_archive()}."
    )
