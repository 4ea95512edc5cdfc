"""Shared by the scripts that train."""

import subprocess
import sys
from pathlib import Path

from facetrain.storage.run_directory import RunDirectory


def run_facetrain(*arguments: object, cores: list[int] | None = None) -> None:
    taskset = ["taskset", "-c", ",".join(map(str, cores))] if cores else []
    subprocess.run([*taskset, sys.executable, "-m", "facetrain", *map(str, arguments)], check=True)


def complete_run(run_directory: Path, *overrides: str, cores: list[int] | None = None) -> None:
    """Start or resume the run, unless it has finished."""
    run = RunDirectory(run_directory)
    if not run.is_started:
        run_facetrain("train", *overrides, f"run_dir={run_directory}", cores=cores)
    elif not run.is_finished:
        run_facetrain("train", f"resume={run_directory}", cores=cores)
