"""Validation during training, which selects the best checkpoint."""

import time
from dataclasses import replace
from itertools import chain, takewhile, zip_longest
from typing import Any

import numpy as np
from lightning.pytorch import Callback, Trainer

from facetrain.configuration.schema import ValidationConfig
from facetrain.core.detections import Detections
from facetrain.core.image_io import read_image
from facetrain.evaluation.benchmarks.base import Benchmark
from facetrain.evaluation.evaluator import PredictionOrError, predict_samples, score_predictions
from facetrain.media.draw import draw
from facetrain.models.backend import TorchBackend
from facetrain.storage.run_directory import RunDirectory
from facetrain.training.callbacks.progress import ProgressLogger
from facetrain.training.callbacks.signals import StopSynchronizer
from facetrain.training.loggers import IMAGE_LOGGERS, log_images
from facetrain.training.network.batched_backend import BatchedBackend
from facetrain.training.network.module import DetectionModule

MIN_IMAGE_COUNT = 4
LOGGED_IMAGE_COUNT = 4
DEFAULT_PIXEL_COUNT = 1024 * 768  # of an image whose size is unknown
RELATIVE_PIXEL_COST = {"cpu": 0.5, "cuda": 4.0}  # validation over training; on a GPU, decoding dominates


class PeriodicValidation(Callback):
    """Scores the EMA weights at equal intervals, through the same `Detector` that users get.

    The subset is a prefix of a fixed permutation of the validation images, strided over the processes. The first
    validation takes as many images as its part of `validation.share` allows, and later ones take the same. With
    `steps`, the cost is estimated from pixel counts instead of the clock, so the run is reproducible. A run with
    `init` first saves and validates its initial weights.
    """

    def __init__(
        self,
        settings: ValidationConfig,
        benchmark: Benchmark,
        run: RunDirectory,
        progress: ProgressLogger,
        synchronizer: StopSynchronizer,
        pixels_per_step: float,
    ) -> None:
        self.validation_count, self.time_fraction = settings.checks, settings.share / settings.checks
        self.benchmark, self.run, self.progress, self.synchronizer = benchmark, run, progress, synchronizer
        self.pixels_per_step = pixels_per_step
        self.sample_indices = np.random.default_rng(0).permutation(len(benchmark.samples)).tolist()
        # The index of the latest validation, its image count, the best score, and the total time spent.
        self.state: dict[str, Any] = {"done": 0, "images": None, "best": -1.0, "seconds": 0.0}

    @property
    def state_key(self) -> str:
        return "validation"

    def state_dict(self) -> dict[str, Any]:
        return self.state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.state = state_dict

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        if pl_module.budget.step:
            self._validate_if_due(trainer, pl_module)
        elif pl_module.config.init and self.state["images"] is None:
            trainer.save_checkpoint(self.run.start_checkpoint, weights_only=False)
            self._validate(trainer, pl_module, validation_index=0)

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, *_: Any, **__: Any) -> None:
        self._validate_if_due(trainer, pl_module)

    def _validate_if_due(self, trainer: Trainer, module: DetectionModule) -> None:
        validation_index = int(module.budget.progress * self.validation_count)
        if validation_index > self.state["done"]:
            self._validate(trainer, module, validation_index)

    def _validate(self, trainer: Trainer, module: DetectionModule, validation_index: int) -> None:
        start_time, context = time.monotonic(), self.synchronizer.context
        if context.world_size > 1:  # each process has its own running statistics
            state = module.ema_network.state_dict()
            module.ema_network.load_state_dict(
                context.run_on_main_process(lambda: {name: state[name].cpu() for name in state})
            )
        interleaved = chain.from_iterable(zip_longest(*context.all_gather(self._predict_shard(module))))
        predictions = list(takewhile(lambda prediction: prediction is not None, interleaved))
        self.synchronizer.synchronize(trainer, module.budget)
        if self.synchronizer.global_signal:  # the predictions are incomplete; the resumed run validates again
            return
        self.state["done"] = validation_index
        trainer.should_stop = module.budget.finished = validation_index == self.validation_count
        sample_indices = self.sample_indices[: len(predictions)]
        _, score = score_predictions(self.benchmark, predictions, sample_indices, module.spec.class_names)
        self.state["images"] = len(predictions)
        self.state["seconds"] += time.monotonic() - start_time
        if score.threshold is not None:
            module.spec = replace(module.spec, threshold=round(score.threshold, 3))
        self.progress.log_validation(trainer, module.budget, score.metrics, len(predictions))
        for logger in trainer.loggers:
            if isinstance(logger, IMAGE_LOGGERS):
                log_images(logger, self._draw_predictions(predictions, module.spec.threshold), module.budget.step)
        # Finalization compares the initial weights with the best ones, on the whole validation set.
        if validation_index and score.overall >= self.state["best"]:
            self.state["best"] = score.overall
            trainer.save_checkpoint(self.run.best_checkpoint, weights_only=False)

    def _draw_predictions(self, predictions: list[PredictionOrError], threshold: float) -> list[np.ndarray]:
        return [
            draw(read_image(self.benchmark.samples[index].path), detections[detections.scores >= threshold])
            for index, detections in zip(self.sample_indices[:LOGGED_IMAGE_COUNT], predictions, strict=False)
            if isinstance(detections, Detections)
        ]

    def _predict_shard(self, module: DetectionModule) -> list[PredictionOrError]:
        budget, context, image_count, deadline = module.budget, self.synchronizer.context, self.state["images"], np.inf
        samples = [self.benchmark.samples[index] for index in self.sample_indices]
        if image_count is None and budget.steps:
            pixel_cost = RELATIVE_PIXEL_COST.get(module.device.type, 1)
            max_pixel_count = self.time_fraction * budget.steps * self.pixels_per_step / pixel_cost
            pixel_counts = [np.prod(sample.size) if sample.size else DEFAULT_PIXEL_COUNT for sample in samples]
            image_count = max(MIN_IMAGE_COUNT, int(np.searchsorted(np.cumsum(pixel_counts), max_pixel_count)))
        elif image_count is None:
            deadline = time.monotonic() + self.time_fraction * budget.seconds
        backend = TorchBackend(module.ema_network, module.spec, str(module.device))
        detector = self.benchmark.create_detector(BatchedBackend(backend) if module.device.type == "cuda" else backend)
        predictions = []
        for prediction in predict_samples(detector, samples[context.rank : image_count : context.world_size]):
            predictions.append(prediction)
            if self.synchronizer.local_signal or (len(predictions) >= MIN_IMAGE_COUNT and time.monotonic() > deadline):
                break
        return predictions
