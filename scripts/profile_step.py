"""Print the time of each part of a training step on the CPU, with cached images.

python scripts/profile_step.py model=blazeface [data.root=DIR] [other overrides of `facetrain train`]
"""

import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from facetrain.configuration.schema import parse_config
from facetrain.core.allocator import keep_freed_memory
from facetrain.evaluation.profiling.latency import describe_hardware
from facetrain.evaluation.reporting.tables import format_markdown_table
from facetrain.training.config_resolution import resolve_config
from facetrain.training.distributed import DistributedContext
from facetrain.training.network.hardware import has_bfloat16
from facetrain.training.network.procedure import assemble_module, prepare_execution
from facetrain.training.splits import DatasetSplits

IMAGE_COUNT = 40  # few enough for the warm-up to cache them
WARM_UP_BLOCK_COUNT, TIMED_BLOCK_COUNT = 1, 2


def main() -> None:
    config = parse_config(resolve_config(sys.argv[1:]))
    module, augmentation = assemble_module(config)
    samples = DatasetSplits.load(config).train[:IMAGE_COUNT]
    datamodule = prepare_execution(module, augmentation, samples, None, torch.device("cpu"), DistributedContext())
    batches, optimizer = datamodule.train_dataloader(), module.configure_optimizers()
    keep_freed_memory()
    seconds_by_part: dict[str, float] = defaultdict(float)

    @contextmanager
    def measure_time(part: str) -> Iterator[None]:
        start_time = time.perf_counter()
        yield
        seconds_by_part[part] += time.perf_counter() - start_time

    for block_count in (WARM_UP_BLOCK_COUNT, TIMED_BLOCK_COUNT):
        seconds_by_part.clear()
        for _ in range(step_count := block_count * len(datamodule.source.schedule.shapes)):
            with measure_time("Loading"):
                images, targets = next(batches)
            with measure_time("Network, forward and backward"), torch.autocast("cpu", enabled=has_bfloat16(cuda=False)):
                output = module.network(images, targets)
            with measure_time("Assignment and loss, with its gradient"):
                loss = torch.stack(list(module.objective(output, targets).values())).sum()
                stages = [output, output.rois] if output.rois else [output]
                tensors = [tensor for stage in stages for tensor in (stage.logits, stage.boxes, stage.landmarks)]
                tensors = [tensor for tensor in (*tensors, *output.extras.values()) if tensor is not None]
                gradients = torch.autograd.grad(loss, tensors, materialize_grads=True)
            with measure_time("Network, forward and backward"):
                torch.autograd.backward(tensors, gradients)
            with measure_time("Optimizer"):
                optimizer.step()
                optimizer.zero_grad()
    total_seconds = sum(seconds_by_part.values())
    rows = [
        [part, f"{1000 * seconds / step_count:.1f}", f"{seconds / total_seconds:.0%}"]
        for part, seconds in seconds_by_part.items()
    ]
    print(format_markdown_table(["Part", "ms", "Fraction"], rows), describe_hardware(), sep="\n")


if __name__ == "__main__":
    main()
