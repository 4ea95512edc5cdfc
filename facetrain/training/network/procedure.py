"""Training one network by gradient descent, in Lightning."""

import logging
import warnings
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace

import torch

from facetrain.configuration.compose import instantiate_config
from facetrain.configuration.schema import TrainConfig
from facetrain.core.allocator import keep_freed_memory
from facetrain.core.errors import FacetrainError
from facetrain.core.file_io import name_full_disk
from facetrain.core.sample import Sample
from facetrain.data.cpu.image_cache import ImageCache, Relabel
from facetrain.data.cpu.pipeline import Augmentation
from facetrain.data.cpu.source import BatchBlockDataset, CpuBatchSource
from facetrain.data.device.source import DeviceBatchSource
from facetrain.data.device.transforms import render_batch
from facetrain.models.checkpoints import read_checkpoint
from facetrain.storage.run_directory import RunDirectory
from facetrain.training.callbacks.batch_norm_freezing import BatchNormFreezer
from facetrain.training.callbacks.checkpoint import PeriodicCheckpoint
from facetrain.training.callbacks.progress import ProgressLogger
from facetrain.training.callbacks.signals import StopSynchronizer
from facetrain.training.callbacks.validation import PeriodicValidation
from facetrain.training.distillation import build_pseudo_labeler
from facetrain.training.distributed import DistributedContext
from facetrain.training.finalization import finalize_run
from facetrain.training.loggers import check_logger, open_loggers
from facetrain.training.network.compilation import CompiledFunction
from facetrain.training.network.data_module import FaceDataModule
from facetrain.training.network.execution import check_execution, plan_execution
from facetrain.training.network.hardware import get_available_memory
from facetrain.training.network.module import DetectionModule
from facetrain.training.network.trainer_factory import build_trainer
from facetrain.training.optim.schedules import parse_duration
from facetrain.training.splits import DatasetSplits

log = logging.getLogger(__name__)

MAX_CACHE_FRACTION = 0.7  # of the available memory, for the image cache

# Lightning warns about two deliberate choices: a single endless epoch, and an EMA network in eval mode.
EXPECTED_WARNINGS = (
    ".*(resuming from a checkpoint that ended before|LeafSpec|GPU available but not used|in eval mode at the start).*"
)


class NetworkProcedure:
    """The `Procedure` of every single-network model."""

    def check(self, config: TrainConfig, context: DistributedContext, resumed: bool = False) -> None:
        parse_duration(config.save_every, "save_every")
        check_logger(config.logger)
        check_execution(config, assemble_module(config, resumed)[1], context.world_size)
        build_trainer(config.trainer, context)

    def run(self, config: TrainConfig, data: DatasetSplits, run: RunDirectory, context: DistributedContext) -> None:
        resumed = run.last_checkpoint.exists()
        if not (resumed and read_checkpoint(run.last_checkpoint)["budget"]["finished"]):
            _fit(*assemble_module(config, resumed), data, run, context)
        if context.is_main_process:
            finalize_run(run, config, data.benchmark)


def assemble_module(config: TrainConfig, resumed: bool = False) -> tuple[DetectionModule, Augmentation]:
    """Build the module and the augmentation, and raise `FacetrainError` if their parts are incompatible."""
    torch.manual_seed(config.seed)
    module = DetectionModule(config, resumed)
    module.configure_optimizers()
    stride = module.network.stride
    with torch.no_grad():
        module.objective.check(module.ema_network.eval()(torch.zeros(1, stride, stride, 3, dtype=torch.uint8)))
    if config.augment is None:
        raise FacetrainError(f"{config.name} needs an augment section; add augment=face_windows")
    augmentation: Augmentation = instantiate_config(config.augment)
    for crop_size, image_count, _ in augmentation.batches:
        if crop_size % stride or image_count * (crop_size // stride) ** 2 < 2:
            raise FacetrainError(
                f"a batch of {image_count} crops of side {crop_size} does not suit this model's stride of {stride}; "
                "in augment.batches, make each side a multiple of it"
            )
    return module, augmentation


def _fit(
    module: DetectionModule,
    augmentation: Augmentation,
    data: DatasetSplits,
    run: RunDirectory,
    context: DistributedContext,
) -> None:
    config = module.config
    module.budget.start_time = data.ready_time
    module.spec = replace(module.spec, origin=data.describe_origin(config))
    loggers = open_loggers(config, run) if context.is_main_process else False
    trainer = build_trainer(config.trainer, context, logger=loggers)
    device = trainer.strategy.root_device
    devices = f"{context.world_size} x {device.type}" if context.world_size > 1 else device.type
    log.info(
        f"Training {config.name} ({module.network.parameter_count:,} parameters) for {module.budget.label} "
        f"on {devices} in {trainer.precision}, into {run.path}"
    )
    if context.is_main_process:
        data.write_report(run)
    keep_freed_memory()
    labeler = build_pseudo_labeler(config, data.has_landmarks, module.feature_loss is not None)
    datamodule = prepare_execution(module, augmentation, data.train, labeler, device, context)

    shapes = augmentation.batches
    pixels_per_step = sum(shape.images * shape.side**2 for shape in shapes) / len(shapes) * context.world_size
    synchronizer, progress = StopSynchronizer(context), ProgressLogger(config.trainer.log_every_n_steps)
    trainer.callbacks += [  # type: ignore[attr-defined]
        synchronizer,
        progress,
        BatchNormFreezer(module.optim.frozen_norm_fraction, context),
        PeriodicValidation(config.validation, data.benchmark, run, progress, synchronizer, pixels_per_step),
        PeriodicCheckpoint(run.last_checkpoint, parse_duration(config.save_every, "save_every")),
    ]
    checkpoint_path = run.last_checkpoint if run.last_checkpoint.exists() else None
    with synchronizer.defer_signals(run.path), closing(datamodule), warnings.catch_warnings(), name_full_disk(run.logs):
        warnings.filterwarnings("ignore", EXPECTED_WARNINGS)
        trainer.fit(module, datamodule=datamodule, ckpt_path=checkpoint_path)
    torch.cuda.empty_cache()  # returns the image pool's memory, which other runtimes need for the final scoring


def prepare_execution(
    module: DetectionModule,
    augmentation: Augmentation,
    samples: Sequence[Sample],
    relabel: Relabel | None,
    device: torch.device,
    context: DistributedContext,
) -> FaceDataModule:
    """Apply the `ExecutionPlan` to `module` and `augmentation`, and return the data module that it calls for."""
    config, plan = module.config, plan_execution(module, augmentation, device, context.world_size)
    augmentation.batches = plan.batches
    module.lr_scale *= plan.lr_scale
    if plan.compiles:
        module.compile_step(capture=device.type == "cuda")
    worker_count = config.loader.workers
    if worker_count == "auto":
        worker_count = 0 if device.type == "cpu" else context.cpu_count - 1
    node_cache_bytes = min(config.loader.cache_gb * 1e9, MAX_CACHE_FRACTION * get_available_memory())
    cache_bytes = node_cache_bytes / context.local_world_size
    if not plan.on_device:
        cache, thread_count = ImageCache(samples, cache_bytes, relabel), 1 if worker_count else context.cpu_count
        blocks = BatchBlockDataset(cache, augmentation, config.seed, thread_count)
        return FaceDataModule(CpuBatchSource(blocks, worker_count), module.budget, context, device, {})

    source = DeviceBatchSource(
        ImageCache(samples, 0, relabel),
        augmentation,
        config.seed,
        device,
        plan.pool_bytes or cache_bytes,
        world_size=context.world_size,
        worker_count=worker_count,
        thread_count=context.cpu_count,
        render=CompiledFunction("Augmentation", render_batch) if plan.compiles else render_batch,
    )
    layout = source.planner.layout
    log.info(f"The image pool on {device.type} holds {layout.slot_count / len(layout.shards):.0%} of the training set")
    capacities = source.planner.estimate_target_capacities() if plan.pads_targets else {}
    return FaceDataModule(source, module.budget, context, device, capacities)
