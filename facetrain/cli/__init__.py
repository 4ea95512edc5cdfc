"""The commands. Each module has `arguments(parser)` and `run(args)`, and does only parsing and printing."""

import argparse
import importlib
import logging
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import NoReturn

from facetrain.core.errors import FacetrainError, require_full_install
from facetrain.version import __version__

COMMANDS = {
    "train": "train a detector, then score and export it",
    "eval": "score a model, or anyone's predictions, on a benchmark",
    "export": "write a checkpoint as an ONNX file",
    "detect": "find, crop, align or blur the faces in images and videos",
    "label": "label images with a model, as a data set to correct",
    "models": "list the bundled models",
    "benchmark": "compare the size and latency of models",
    "search": "look for a network that suits this machine",
    "inspect": "check a data set, and see what a model would be shown",
    "compare": "put scored runs side by side",
    "download": "fetch a data set ahead of time",
}
INFERENCE_COMMANDS = ("detect", "label", "models")  # the commands that facetrain-inference has the dependencies for
TRAINING_COMMANDS = ("train", "search")  # these handle SIGTERM themselves, between two steps


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message}; see --help\n")


def main(argv: Sequence[str] | None = None) -> NoReturn:
    """`facetrain COMMAND ...`"""
    argv = list(sys.argv[1:] if argv is None else argv)
    listing = "\n".join(f"  {name:10} {summary}" for name, summary in COMMANDS.items())
    parser = Parser("facetrain", epilog=f"commands:\n{listing}", formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--version", action="version", version=__version__)
    parser.add_argument("command", choices=COMMANDS, metavar="COMMAND")
    name = parser.parse_args(argv[:1]).command
    run(name, argv[1:], f"facetrain {name}")


def run(name: str, argv: Sequence[str] | None = None, program: str | None = None) -> NoReturn:
    """Run one command and exit. A user's mistake ends in one line on standard error."""
    _print_logs()
    try:
        if name not in INFERENCE_COMMANDS:
            require_full_install(f"`facetrain {name}`")
        command = importlib.import_module(f"facetrain.cli.{name}")
        parser = Parser(program, description=command.__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
        command.arguments(parser)
        with nullcontext() if name in TRAINING_COMMANDS else _exit_on_sigterm():
            command.run(parser.parse_intermixed_args(argv))
    except (FacetrainError, OSError) as error:
        print(f"error: {' '.join(str(error).splitlines())}", file=sys.stderr)
        sys.exit(getattr(error, "status", 1))
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        sys.exit(130)
    sys.exit(0)


@contextmanager
def _exit_on_sigterm() -> Iterator[None]:
    """Turn SIGTERM into `SystemExit`, so that `finally` blocks delete partial files."""
    previous_handler = signal.signal(signal.SIGTERM, lambda number, _frame: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous_handler)


def _print_logs() -> None:
    """News goes to standard output, and warnings to standard error."""
    news, warnings = logging.StreamHandler(sys.stdout), logging.StreamHandler(sys.stderr)
    news.addFilter(lambda record: record.levelno < logging.WARNING)
    warnings.setLevel(logging.WARNING)
    logger = logging.getLogger("facetrain")
    logger.handlers, logger.propagate = [news, warnings], False
    logger.setLevel(logging.INFO)
