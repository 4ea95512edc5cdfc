"""A whole run: validate the config, read the data, lock a run directory, and call the model's procedure."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import Protocol

from facetrain.configuration.compose import Config, instantiate_config
from facetrain.configuration.schema import TrainConfig, parse_config
from facetrain.storage.run_directory import RunDirectory, create_run_directory
from facetrain.training.config_resolution import resolve_auto_values
from facetrain.training.distributed import DistributedContext
from facetrain.training.network.hardware import select_device
from facetrain.training.provenance import collect_provenance, warn_about_differences, write_provenance
from facetrain.training.splits import DatasetSplits
from facetrain.training.stored_config import read_resumed_config

log = logging.getLogger(__name__)


class Procedure(Protocol):
    """Trains one kind of detector. The config's `procedure` section builds it."""

    def check(self, config: TrainConfig, context: DistributedContext, resumed: bool = False) -> None:
        """Raise `FacetrainError` for incompatible settings. No data has been read and no file written yet."""

    def run(self, config: TrainConfig, data: DatasetSplits, run: RunDirectory, context: DistributedContext) -> None:
        """Train from the state in `run`, and write a detector there. Write `run.metrics` last."""


def build_checked_procedure(
    config: TrainConfig, context: DistributedContext | None = None, resumed: bool = False
) -> Procedure:
    procedure: Procedure = instantiate_config(config.procedure)
    procedure.check(config, context or DistributedContext(), resumed)
    return procedure


def start_run(composed_config: Config) -> Path:
    """Train a new run, and return its directory."""
    config = parse_config(composed_config)
    with _open_context(config) as context:
        if config.run_dir:
            context.run_on_main_process(RunDirectory(Path(config.run_dir)).check_unused)
        procedure, data = build_checked_procedure(config, context), DatasetSplits.load(config)
        config = resolve_auto_values(config, data)
        with _lock_on_main_process(create_run_directory(config.run_dir, config.name, config.to_dict()), context) as run:
            if context.is_main_process:
                write_provenance(provenance := collect_provenance(data, context), run)
                if config.from_run:
                    warn_about_differences(provenance, RunDirectory(Path(config.from_run)))
            procedure.run(config, data, run, context)
    return run.path


def resume_run(run_directory: Path, overrides: Sequence[str] = ()) -> Path:
    """Continue a run from its last checkpoint, and return its directory."""
    run = RunDirectory(run_directory)
    config = read_resumed_config(run, overrides)
    with _open_context(config) as context, _lock_on_main_process(run.acquire_lock(), context):
        if run.is_finished:
            log.info("The run in %s has finished already. To fine-tune it, use init=%s", run.path, run.path)
        else:
            procedure, data = build_checked_procedure(config, context, resumed=True), DatasetSplits.load(config)
            if context.is_main_process:
                warn_about_differences(collect_provenance(data, context), run)
            procedure.run(config, data, run, context)
    return run.path


@contextmanager
def _open_context(config: TrainConfig) -> Iterator[DistributedContext]:
    context = DistributedContext.from_environment()
    if not context.is_main_process:
        logging.getLogger("facetrain").setLevel(logging.ERROR)
    with context.open_process_group(cuda=select_device(config.trainer.accelerator) == "cuda"):
        yield context


@contextmanager
def _lock_on_main_process(
    lock: AbstractContextManager[RunDirectory], context: DistributedContext
) -> Iterator[RunDirectory]:
    """Enter `lock` on the main process, and broadcast its run directory."""
    with ExitStack() as stack:
        yield context.run_on_main_process(lambda: stack.enter_context(lock))
