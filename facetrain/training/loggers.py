"""A run's loggers. CSV is always on; TensorBoard and Weights & Biases also get the config and sample predictions."""

import os
import textwrap
import uuid
import warnings
from collections.abc import Sequence

import numpy as np
import yaml
from lightning.pytorch.loggers import CSVLogger, Logger, TensorBoardLogger, WandbLogger

from facetrain.configuration.compose import Config, get_target_class, instantiate_config
from facetrain.configuration.schema import TrainConfig
from facetrain.core.errors import FacetrainError, get_first_line, require_module
from facetrain.core.file_io import read_text, write_file
from facetrain.storage.run_directory import RunDirectory

IMAGE_LOGGERS = (TensorBoardLogger, WandbLogger)
WANDB_OFFLINE_MODES = ("offline", "dryrun", "disabled")


def check_logger(node: Config) -> None:
    """Raise `FacetrainError` for a missing package, or for what would later block at a login prompt."""
    logger_class = get_target_class(node)
    if issubclass(logger_class, TensorBoardLogger):
        require_module("tensorboard", "logger=tensorboard")
    if issubclass(logger_class, WandbLogger):
        require_module("wandb", "logger=wandb")
        _check_wandb_login(node)


def _check_wandb_login(node: Config) -> None:
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    import wandb

    if node.get("offline") or wandb.run or (node.get("mode") or wandb.setup().settings.mode) in WANDB_OFFLINE_MODES:
        return
    remedy = "run `wandb login --relogin`, or add logger.offline=true"
    try:
        is_signed_in = wandb.login(prompt=False, verify=True)
    except wandb.Error as error:
        raise FacetrainError(f"cannot sign in to Weights & Biases ({get_first_line(error)}); {remedy}") from error
    if not is_signed_in:
        raise FacetrainError(f"Weights & Biases has no API key; {remedy}")


def open_loggers(config: TrainConfig, run: RunDirectory) -> list[Logger]:
    """Return the configured logger, preceded by a CSV logger unless it is one."""
    logger = _open_logger(config, run)
    if isinstance(logger, WandbLogger):
        logger.experiment.config.update(config.to_dict(), allow_val_change=True)
    elif isinstance(logger, TensorBoardLogger):
        text = yaml.safe_dump(config.to_dict(), sort_keys=False, allow_unicode=True)
        logger.experiment.add_text("config", textwrap.indent(text, "    "))  # a Markdown code block
    return [logger] if isinstance(logger, CSVLogger) else [CSVLogger(run.path, run.logs.name), logger]


def _open_logger(config: TrainConfig, run: RunDirectory) -> Logger:
    if not issubclass(get_target_class(config.logger), WandbLogger):
        return instantiate_config(config.logger, save_dir=run.path)
    if not run.wandb_id.exists():  # a resumed run logs under the same ID
        write_file(run.wandb_id, uuid.uuid4().hex[:12])
    name = config.logger.get("name") or run.path.resolve().name
    return instantiate_config(config.logger, save_dir=run.path, name=name, id=read_text(run.wandb_id).strip())


def log_images(logger: TensorBoardLogger | WandbLogger, images: Sequence[np.ndarray], step: int) -> None:
    """Log RGB uint8 `[H, W, 3]` images with detections drawn on them."""
    if isinstance(logger, WandbLogger):
        logger.log_image("detections", list(images), step)
        return
    for index, image in enumerate(images):
        logger.experiment.add_image(f"detections/{index}", image, step, dataformats="HWC")


def log_final_metrics(config: TrainConfig, run: RunDirectory, metrics: dict[str, float], step: int) -> None:
    """Add the score on the whole validation set to TensorBoard or Weights & Biases, and close the logger."""
    logger = _open_logger(config, run) if issubclass(get_target_class(config.logger), IMAGE_LOGGERS) else None
    if isinstance(logger, WandbLogger):
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "There is a wandb run already in progress")
            logger.experiment.summary.update(metrics)
        logger.log_image("curves", [str(path) for path in (run.curve_plot, run.loss_plot, run.validation_plot)])
        logger.experiment.finish()
    elif isinstance(logger, TensorBoardLogger):
        logger.log_metrics({f"final/{name}": value for name, value in metrics.items()}, step)
        logger.finalize("success")
