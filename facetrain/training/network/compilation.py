"""Compiling parts of a step, with an eager fallback.

On CUDA, torch's `reduce-overhead` mode also captures the forward and backward passes as CUDA graphs. Autograd connects
them as usual, so Lightning's precision plugins, DDP and any optimizer work unchanged.
"""

import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from facetrain.core.errors import get_first_line
from facetrain.objectives.assigners.base import Targets
from facetrain.objectives.normalization import use_local_counts

log = logging.getLogger(__name__)

WARM_UP_CALL_COUNT = 3  # CUDA graph trees run a function once, then record it, then replay it
# Each batch shape and batch-norm mode is one graph. Splitting it at DDP's buckets would not benefit small networks.
DYNAMO_SETTINGS = {"recompile_limit": 64, "optimize_ddp": False}

LossFunction = Callable[[Tensor, Targets, int], dict[str, Tensor]]


class CompiledFunction:
    """Calls `function` as one static graph. After the first failure, it logs the cause and calls it eagerly.

    Args:
        name: The subject of the log message.
        capture: Replay the graph as a CUDA graph. The next training step then overwrites its outputs.
    """

    def __init__(self, name: str, function: Callable[..., Any], capture: bool = False) -> None:
        self.name, self.function, self.capture, self.has_failed = name, function, capture, False
        mode = "reduce-overhead" if capture else None
        self.compiled = torch.compile(function, fullgraph=True, dynamic=False, mode=mode)

    def __call__(self, *arguments: Any) -> Any:
        if not self.has_failed:
            try:
                return self.call_compiled(*arguments)
            except Exception as error:
                self.record_failure(error)
        return self.function(*arguments)

    def call_compiled(self, *arguments: Any) -> Any:
        with torch._dynamo.config.patch(DYNAMO_SETTINGS):
            return self.compiled(*arguments)

    def record_failure(self, error: Exception) -> None:
        self.has_failed = True
        frames = getattr(error, "real_stack", None)  # where Dynamo stopped in the traced code
        location = f" in {frames[-1].name} ({frames[-1].filename}:{frames[-1].lineno})" if frames else ""
        log.warning("%s runs eagerly, because compilation failed%s: %s", self.name, location, get_first_line(error))
        if self.capture:
            # An aborted capture can leave the generator's state in capture mode, in which it rejects eager calls.
            generator = torch.cuda.default_generators[torch.cuda.current_device()]
            generator.graphsafe_set_state(generator.clone_state())


class CompiledLosses:
    """Computes a step's losses, compiled for padded targets and eagerly for those that exceeded the padding.

    Processes choose between the two independently, so neither may communicate: each normalizes by its own counts.

    Args:
        module: Owns the parameters and buffers that `function` uses.
    """

    def __init__(self, function: LossFunction, module: nn.Module, capture: bool) -> None:
        self.function = CompiledFunction("The forward and backward pass", function, capture)
        self.module, self.layers = module, list(module.modules())
        self.warm_signatures: set[tuple[Any, ...]] = set()

    def __call__(self, images: Tensor, targets: Targets, variant: int) -> dict[str, Tensor]:
        with use_local_counts():
            signature = images.shape, len(targets), variant, sum(layer.training for layer in self.layers)
            if targets.is_padded and not self.function.has_failed and signature not in self.warm_signatures:
                self.warm_signatures.add(signature)
                self._warm_up(images, targets, variant)
            torch.compiler.cudagraph_mark_step_begin()
            return (self.function if targets.is_padded else self.function.function)(images, targets, variant)

    def _warm_up(self, images: Tensor, targets: Targets, variant: int) -> None:
        """Compile and capture both passes without side effects, as Lightning's backward call cannot fall back."""
        parameters = [parameter for parameter in self.module.parameters() if parameter.requires_grad]
        saved_buffers = [(buffer, buffer.clone()) for buffer in self.module.buffers()]
        with torch.random.fork_rng([images.device] if images.is_cuda else [], device_type="cuda"):
            try:
                for _ in range(WARM_UP_CALL_COUNT):
                    torch.compiler.cudagraph_mark_step_begin()
                    total_loss = torch.stack(list(self.function.call_compiled(images, targets, variant).values())).sum()
                    torch.autograd.grad(total_loss, parameters, allow_unused=True)
            except Exception as error:
                self.function.record_failure(error)
        for buffer, values in saved_buffers:
            buffer.copy_(values)
