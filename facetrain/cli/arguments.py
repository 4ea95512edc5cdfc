"""Arguments and argument types that several commands share."""

import argparse
from pathlib import Path

MAX_DIMENSION = 8000


def add_config_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--config-dir", type=Path, action="append", default=[], help="a directory of config groups")


def parse_positive_integer(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not 1 or more")
    return int(text)


def parse_boolean(text: str) -> bool:
    if text.lower() not in ("true", "false"):
        raise argparse.ArgumentTypeError(f"{text!r} is not true or false")
    return text.lower() == "true"


def parse_fraction(text: str) -> float:
    if not 0 < float(text) <= 1:
        raise argparse.ArgumentTypeError(f"{text} is not above 0 and at most 1")
    return float(text)


def parse_size(text: str) -> tuple[int, int]:
    """Height and width from "480x640", or from "640" for a square."""
    height, cross, width = text.lower().partition("x")
    dimensions = parse_positive_integer(height), parse_positive_integer(width if cross else height)
    if max(dimensions) > MAX_DIMENSION:
        raise argparse.ArgumentTypeError(f"{text} has a dimension over {MAX_DIMENSION}")
    return dimensions
