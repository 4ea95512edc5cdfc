"""Compare the training throughput of the device path with the bare network's and with the CPU loader's.

    python scripts/time_device_path.py model=kestrel data.root=DIR [other overrides of `facetrain train`]

Both paths run in Lightning, without validation or checkpoints. The bare network is the forward and backward pass and
the optimizer on one random batch, compiled if the step is. Compilation comes first and is not timed; add
trainer.compile=false to skip it.
"""

import logging
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from itertools import cycle
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from torch import Tensor

from facetrain.configuration.schema import TrainConfig, parse_config
from facetrain.core.allocator import keep_freed_memory
from facetrain.core.sample import Sample
from facetrain.evaluation.reporting.tables import format_markdown_table
from facetrain.training.config_resolution import resolve_config
from facetrain.training.distributed import DistributedContext
from facetrain.training.network.compilation import CompiledFunction
from facetrain.training.network.module import DetectionModule
from facetrain.training.network.procedure import assemble_module, prepare_execution
from facetrain.training.network.trainer_factory import build_trainer
from facetrain.training.splits import DatasetSplits

IMAGE_COUNT = 500  # so that both paths hold all images, and start quickly
WARM_UP_STEP_COUNT, TIMED_SECONDS = 12, 6


class ThroughputMeter(Callback):
    """Measures megapixels per second after the warm-up, for `TIMED_SECONDS`."""

    def __init__(self) -> None:
        self.step_count, self.pixel_count, self.start_time, self.throughput = 0, 0, 0.0, 0.0

    def record_step(self, images: Tensor) -> None:
        self.step_count += 1
        self.pixel_count += images.numel() // 3
        is_timed = self.step_count > WARM_UP_STEP_COUNT
        if is_timed and time.perf_counter() - self.start_time < TIMED_SECONDS:
            return
        torch.get_device_module(images.device).synchronize()
        if is_timed:
            self.throughput = self.pixel_count / 1e6 / (time.perf_counter() - self.start_time)
        else:
            self.pixel_count, self.start_time = 0, time.perf_counter()

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        self.record_step(batch[0])
        trainer.should_stop = bool(self.throughput)


def time_training(config: TrainConfig, samples: Sequence[Sample]) -> tuple[float, Callable[[], float]]:
    """Return the throughput of training, and a function that measures the bare network's on the same shapes."""
    (module, augmentation), meter, context = assemble_module(config), ThroughputMeter(), DistributedContext()
    trainer = build_trainer(config.trainer, context, callbacks=[meter])
    device = trainer.strategy.root_device
    with closing(prepare_execution(module, augmentation, samples, None, device, context)) as datamodule:
        trainer.fit(module, datamodule=datamodule)
    shapes = [(shape.images, shape.side, shape.side, 3) for shape in augmentation.batches]
    return meter.throughput, lambda: time_network(module.to(device), trainer, shapes)


def time_network(module: DetectionModule, trainer: Trainer, shapes: Sequence[tuple[int, ...]]) -> float:
    def sum_outputs(images: Tensor) -> Tensor:
        output = module.network(images)
        tensors = [t for stage in (output, output.rois) if stage for t in (stage.logits, stage.boxes, stage.landmarks)]
        return torch.stack([tensor.mean() for tensor in tensors if tensor is not None]).sum()

    torch.compiler.reset()  # Lightning's teardown moved the parameters
    function = (
        CompiledFunction("The network", sum_outputs, module.captures_graphs) if module.compiled_losses else sum_outputs
    )
    meter, optimizer = ThroughputMeter(), module.configure_optimizers()
    for group in optimizer.param_groups:
        group["lr"] = 0.0  # this objective is unbounded
    batches = cycle([torch.randint(256, shape, dtype=torch.uint8, device=module.device) for shape in shapes])
    while not meter.throughput:
        torch.compiler.cudagraph_mark_step_begin()
        optimizer.zero_grad()
        with trainer.precision_plugin.train_step_context():
            loss = function(images := next(batches))
        loss.backward()
        optimizer.step()
        meter.record_step(images)
    return meter.throughput


def main() -> None:
    logging.basicConfig(format="%(message)s")
    logging.getLogger("facetrain").setLevel(logging.INFO)
    keep_freed_memory()
    device_config, loader_config = (
        parse_config(resolve_config([*sys.argv[1:], f"loader.on_device={value}"])) for value in ("true", "false")
    )
    samples = DatasetSplits.load(device_config).train[:IMAGE_COUNT]
    device_throughput, measure_network = time_training(device_config, samples)
    throughputs = {"Device path": device_throughput, "Bare network": measure_network()}
    throughputs["CPU loader"] = time_training(loader_config, samples)[0]
    rows = [[name, f"{value:.1f}", f"{device_throughput / value:.2f}"] for name, value in throughputs.items()]
    print(format_markdown_table(["Path", "Megapixels/s", "Device path / this"], rows))
    print(torch.cuda.get_device_name() if torch.cuda.is_available() else "No CUDA device", torch.__version__)


if __name__ == "__main__":
    main()
