"""How a run uses its device: where batches are rendered, how large they are, and whether the step is compiled."""

import logging
from dataclasses import dataclass

import torch

from facetrain.configuration.schema import TrainConfig
from facetrain.core.errors import FacetrainError
from facetrain.data.cpu.pipeline import Augmentation, BatchShape
from facetrain.data.device.color import list_unsupported_transforms
from facetrain.models.detectors.dense import DenseDetector
from facetrain.models.detectors.two_stage import TwoStageDetector
from facetrain.training.network.module import DetectionModule

log = logging.getLogger(__name__)

# These are estimates, not measurements.
ACTIVATIONS_PER_MULTIPROCESSOR, MAX_BATCH_SCALE = 2e6, 32
LR_EXPONENT = -0.25  # of the batch scale: a GPU takes many more steps in a budget, and a long run needs a lower rate
MIN_SECONDS_PER_GRAPH, MIN_STEPS_PER_GRAPH = 120, 5000  # for compilation to pay off
BYTES_PER_ACTIVATION, RENDER_BYTES_PER_PIXEL, RESERVED_BYTES = 12, 200, 2.5e9
MIN_POOL_BYTES, MAX_POOL_FRACTION, MIN_FREE_FRACTION = 5e8, 0.7, 0.85


@dataclass(frozen=True)
class ExecutionPlan:
    batches: list[BatchShape]  # of one process
    lr_scale: float
    on_device: bool
    pool_bytes: float | None  # None: the size of the host's image cache
    pads_targets: bool
    compiles: bool


def check_execution(config: TrainConfig, augment: Augmentation, world_size: int) -> None:
    """Raise `FacetrainError` for a setting that `plan_execution` cannot meet on any device."""
    divide_batches(augment, world_size)
    if config.loader.on_device is True and (names := list_unsupported_transforms(augment.color)):
        raise FacetrainError(f"augment.colour.{names[0]} has no device version; remove it or set loader.on_device=auto")


def plan_execution(
    module: DetectionModule, augment: Augmentation, device: torch.device, world_size: int
) -> ExecutionPlan:
    """Resolve `trainer.compile` and the `loader` section."""
    config, loader, is_cuda = module.config, module.config.loader, device.type == "cuda"
    on_device = (is_cuda or config.trainer.compile is True) if loader.on_device == "auto" else loader.on_device
    if on_device and (names := list_unsupported_transforms(augment.color)):
        log.info("Batches are rendered on the CPU, because augment.colour.%s has no device version", names[0])
        on_device = False

    batches, lr_scale = divide_batches(augment, world_size), 1.0
    pixel_counts = [shape.images * shape.side**2 for shape in batches]
    activations_per_pixel = count_activations_per_pixel(module.ema_network) if is_cuda and on_device else 0
    batch_scale = 1 if loader.batch_scale == "auto" else loader.batch_scale
    if loader.batch_scale == "auto" and activations_per_pixel and not (config.steps or augment.global_batch):
        capacity = ACTIVATIONS_PER_MULTIPROCESSOR * torch.cuda.get_device_properties(device).multi_processor_count
        batch_scale = max(1, min(MAX_BATCH_SCALE, int(capacity / activations_per_pixel / max(pixel_counts))))
        lr_scale = batch_scale**LR_EXPONENT
    pool_bytes = None if loader.pool_gb == "auto" else loader.pool_gb * 1e9
    if pool_bytes is None and activations_per_pixel:
        bytes_per_pixel = BYTES_PER_ACTIVATION * activations_per_pixel + RENDER_BYTES_PER_PIXEL
        pool_bytes = _select_pool_bytes(device, batch_scale * max(pixel_counts) * bytes_per_pixel)

    batches = [shape._replace(images=shape.images * batch_scale) for shape in batches]
    dynamic_parts = list_dynamic_parts(module)
    obstacle = _find_compilation_obstacle(module, batches, on_device, dynamic_parts, is_cuda)
    if obstacle and (is_cuda or config.trainer.compile is True):
        log.info("The step runs eagerly, because %s", obstacle)
    if batch_scale > 1:
        log.info("The batch size is %d times the recipe's, and the learning rate %.2g times", batch_scale, lr_scale)
    return ExecutionPlan(batches, lr_scale, on_device, pool_bytes, on_device and not dynamic_parts, not obstacle)


def list_dynamic_parts(module: DetectionModule) -> list[str]:
    """Name the parts that do not accept padded targets. A subclass has to declare `has_static_shapes` itself."""
    objective = module.objective
    parts = [objective, *(getattr(objective, name) for name in ("assigner", "class_loss") if hasattr(objective, name))]
    if isinstance(module.network, TwoStageDetector):
        parts += [module.network.proposal_selector, getattr(objective, "roi_loss", objective)]
    if type(module.network) not in (DenseDetector, TwoStageDetector):
        parts.append(module.network)
    return [type(part).__name__ for part in parts if not vars(type(part)).get("has_static_shapes")]


def count_activations_per_pixel(network: DenseDetector) -> float:
    """Count the output values of the leaf modules, per input pixel, in evaluation mode."""
    counts, size = [], 2 * network.stride

    def count_output(_layer: torch.nn.Module, _inputs: object, output: object) -> None:
        counts.append(output.numel() if isinstance(output, torch.Tensor) else 0)

    hooks = [
        layer.register_forward_hook(count_output)
        for layer in network.modules()
        if not any(True for _ in layer.children())
    ]
    with torch.no_grad():
        network.eval()(torch.zeros(1, size, size, 3, dtype=torch.uint8, device=network.mean.device))
    for hook in hooks:
        hook.remove()
    return sum(counts) / size**2


def divide_batches(augment: Augmentation, world_size: int) -> list[BatchShape]:
    """Return the batch shapes of one process."""
    if not augment.global_batch:
        return augment.batches
    if uneven := [shape.images for shape in augment.batches if shape.images % world_size]:
        raise FacetrainError(
            f"augment.batches has {uneven[0]} images in total, which {world_size} processes cannot divide equally; "
            "change either number, or set augment.global_batch=false"
        )
    return [shape._replace(images=shape.images // world_size) for shape in augment.batches]


def _select_pool_bytes(device: torch.device, step_bytes: float) -> float:
    """Use the total memory, which unlike the free memory is the same after a resume, unless the GPU is shared."""
    free_bytes, total_bytes = torch.cuda.mem_get_info(device)
    free_bytes += torch.cuda.memory_reserved(device)  # cached from an earlier run in this process
    usable_bytes = total_bytes if free_bytes >= MIN_FREE_FRACTION * total_bytes else free_bytes
    return max(MIN_POOL_BYTES, min(MAX_POOL_FRACTION * usable_bytes, usable_bytes - RESERVED_BYTES - step_bytes))


def _find_compilation_obstacle(
    module: DetectionModule, batches: list[BatchShape], on_device: bool, dynamic_parts: list[str], is_cuda: bool
) -> str | None:
    setting, budget = module.config.trainer.compile, module.budget
    if setting is False or (setting == "auto" and not is_cuda):
        return "trainer.compile=false"
    if not on_device:
        return "the CPU loader does not pad its targets"
    if dynamic_parts:
        return f"{dynamic_parts[0]} has data-dependent shapes"
    graph_count = len({shape[:2] for shape in batches}) * (2 if module.optim.frozen_norm_fraction else 1)
    length = budget.steps / MIN_STEPS_PER_GRAPH if budget.steps else budget.seconds / MIN_SECONDS_PER_GRAPH
    if setting == "auto" and length < graph_count:
        return (
            f"{budget.label} is too short to repay compiling {graph_count} graphs; trainer.compile=true overrides this"
        )
    return None
