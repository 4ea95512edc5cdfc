"""Compare scored runs in one table. Runs that differ only in their seed share a row; the first row is the baseline."""

import argparse
import json
import sys
from pathlib import Path

from facetrain.api.comparison import compare_runs
from facetrain.core.file_io import write_file
from facetrain.evaluation.reporting.run_comparison import TABLE_FORMATS
from facetrain.storage.output_directory import OutputDirectory

RECORD_NAME = "comparison.json"


def arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", type=Path, nargs="+", metavar="RUN", help="a run, a sweep, or the output of `eval`")
    parser.add_argument("--format", choices=TABLE_FORMATS, default="markdown")
    parser.add_argument("--output", type=Path, metavar="DIR", help=f"also write DIR/{RECORD_NAME}")


def run(args: argparse.Namespace) -> None:
    output = args.output and OutputDirectory(args.output, "compare", [RECORD_NAME])
    comparison = compare_runs(args.runs)
    print(comparison.format_table(args.format), end="")
    if args.format == "csv":
        print(*comparison.caption_lines, sep="\n", file=sys.stderr)
    if output:
        with output.stage_files() as directory:
            write_file(directory / RECORD_NAME, json.dumps(comparison.to_record(), indent=2) + "\n")
        print(f"Written to {args.output / RECORD_NAME}{output.describe_archive()}", file=sys.stderr)
