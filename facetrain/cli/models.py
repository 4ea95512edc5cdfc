"""List the bundled models. A name works wherever weights do: -w NAME, init=NAME, teacher=NAME."""

import argparse

from facetrain.core.errors import FacetrainError
from facetrain.storage.model_zoo import DEFAULT_MODEL, DIRECTORY, ZooEntry, ZooResult, read_manifest


def arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("names", nargs="*", metavar="NAME", help="default: every model")


def run(args: argparse.Namespace) -> None:
    entries = {entry.name: entry for entry in read_manifest()}
    if unknown_names := [name for name in args.names if name not in entries]:
        raise FacetrainError(f"there is no bundled model {unknown_names[0]!r}; use one of {', '.join(entries)}")
    print(*(_format_entry(entries[name]) for name in args.names or entries), sep="\n\n")


def _format_entry(entry: ZooEntry) -> str:
    installed = {name: digest for name, digest in entry.sha256.items() if (DIRECTORY / entry.name / name).is_file()}
    rows = [
        ("Parameters", f"{entry.parameters:,}"),
        *((result.benchmark, _format_result(result)) for result in entry.results),
        ("Data", entry.training_data),
        ("Recipe", entry.recipe),
        ("License", entry.license),
        *(("SHA-256", f"{digest}  {name}") for name, digest in installed.items()),
    ]
    title = entry.name + " (default)" * (entry.name == DEFAULT_MODEL) + " (in the full package)" * (not installed)
    return "\n".join([title, *(f"  {label:11} {value}" for label, value in rows)])


def _format_result(result: ZooResult) -> str:
    metrics = "  ".join(f"{name} {value:.3f}" for name, value in result.metrics.items())
    return f"{metrics}  ({result.protocol}; {result.file})"
