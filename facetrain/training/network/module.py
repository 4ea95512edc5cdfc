"""The Lightning module that trains every single-network model."""

import copy
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor

from facetrain.configuration.compose import instantiate_config
from facetrain.configuration.schema import TrainConfig
from facetrain.core.errors import FacetrainError
from facetrain.models.backend import convert_to_channels_last
from facetrain.models.checkpoints import describe_model
from facetrain.objectives.assigners.base import Targets
from facetrain.objectives.retention import DOWNSCALE_FACTORS
from facetrain.storage.model_spec import METADATA_KEY, ModelSpec
from facetrain.storage.run_directory import RunDirectory
from facetrain.training.distillation import build_feature_loss, build_retention_loss
from facetrain.training.initialization import build_network
from facetrain.training.network.compilation import CompiledFunction, CompiledLosses, LossFunction
from facetrain.training.network.data_module import Batch
from facetrain.training.optim.muon import Muon
from facetrain.training.optim.optimizers import build_parameter_groups
from facetrain.training.optim.schedules import Budget, Schedule


class DetectionModule(LightningModule):
    """Trains `network`. Its exponential moving average, `ema_network`, is what gets validated and exported."""

    def __init__(self, config: TrainConfig, resumed: bool = False) -> None:
        super().__init__()
        network, self.spec = build_network(config, resumed)
        if not (config.model and config.objective and config.optim):
            raise FacetrainError(f"{config.name} needs an objective and an optim section; see facetrain train --cfg")
        self.config, self.model_node, self.optim = config, config.model | network.embedded_config, config.optim
        self.budget = Budget(config.budget, config.steps)
        self.feature_loss, self.retention_loss = build_feature_loss(config, network), build_retention_loss(config)
        self.network = convert_to_channels_last(network).train()
        self.ema_network = copy.deepcopy(self.network).requires_grad_(False)
        if self.retention_loss:
            self.retention_loss.freeze_statistics(self.network)
        self.objective = instantiate_config(config.objective)
        self.schedule: Schedule = instantiate_config(self.optim.schedule)
        self.latest_losses: dict[str, Tensor] = {}
        self.lr_scale = config.init_rate if config.init else 1.0
        self.compiled_losses: LossFunction | None = None

    def compile_step(self, capture: bool) -> None:
        """Compile the losses and Muon's update at their first calls; with `capture`, as CUDA graphs."""
        torch.compiler.reset()  # the graphs of an earlier run in this process count toward the recompilation limit
        self.compiled_losses, self.captures_graphs = CompiledLosses(self.compute_losses, self, capture), capture

    def configure_optimizers(self) -> torch.optim.Optimizer:
        groups = build_parameter_groups(
            self.network,
            backbone_lr_scale=self.optim.backbone_lr_scale,
            head_lr_scale=self.optim.head_lr_scale,
            head_bias_lr_scale=self.optim.head_bias_lr_scale,
            roi_lr_scale=self.optim.roi_lr_scale,
        )
        if self.feature_loss:
            groups.append({"params": list(self.feature_loss.parameters()), "lr_scale": 1.0, "use_muon": False})
        optimizer = instantiate_config(self.optim.optimizer.to_dict(), params=groups)
        if self.compiled_losses and isinstance(optimizer, Muon):
            optimizer.compile_function = partial(CompiledFunction, "The optimizer", capture=self.captures_graphs)
        return optimizer

    def on_train_start(self) -> None:
        # Moving a module to its device replaces the buffers, so these lists cannot be built earlier.
        self.ema_tensors, self.network_tensors = map(_list_float_tensors, (self.ema_network, self.network))
        if self.feature_loss:
            self.feature_loss.move_teacher(self.device)
        if self.retention_loss:
            self.retention_loss.move_teacher(self.device)

    def on_train_batch_start(self, batch: Batch, batch_idx: int) -> None:
        learning_rate = self.optim.optimizer.lr * self.schedule(self.budget.step, self.budget.progress)
        learning_rate *= self.lr_scale
        for group in self.trainer.optimizers[0].param_groups:
            group["lr"] = learning_rate * group["lr_scale"]
        # For dropout and proposal sampling. A CUDA graph reads the generator's seed at each replay.
        seed = self.config.seed * 1_000_003 + self.budget.step
        torch.default_generator.manual_seed(seed)
        if self.device.type != "cpu":
            torch.get_device_module(self.device).manual_seed(seed)

    def compute_losses(self, images: Tensor, targets: Targets, retention_phase: int) -> dict[str, Tensor]:
        output = self.network(images, targets)
        with torch.autocast(images.device.type, enabled=False):
            losses = self.objective(output, targets)
        if self.feature_loss:
            losses["features"] = self.feature_loss(images, output)
        if self.retention_loss:
            losses["retention"] = self.retention_loss(self.network, images, retention_phase)
        return losses

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        step = self.budget.step
        retention_phase = step % len(DOWNSCALE_FACTORS) if self.retention_loss else 0
        losses = (self.compiled_losses or self.compute_losses)(*batch, retention_phase)
        values = torch.stack(list(losses.values()))  # a copy, which the next CUDA graph replay does not overwrite
        total_loss = values.sum()
        # On an accelerator the check waits for the device, so it is made only in steps that are logged.
        is_checked = total_loss.is_cpu or (step + 1) % self.config.trainer.log_every_n_steps == 0
        if is_checked and not total_loss.isfinite():
            raise self.build_divergence_error()
        self.latest_losses = dict(zip(losses, values.detach(), strict=True))
        return total_loss

    def optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        super().optimizer_step(*args, **kwargs)
        self.budget.step += 1
        # The average spans the last tenth of the steps so far; otherwise a short run would keep its initialization.
        decay = min(self.optim.ema_decay, self.budget.step / (self.budget.step + 9))
        with torch.no_grad():
            torch._foreach_lerp_(self.ema_tensors, self.network_tensors, 1 - decay)

    def build_divergence_error(self) -> FacetrainError:
        return FacetrainError(
            f"the loss or the weights are not finite at step {self.budget.step}; the saved checkpoints are from "
            "before that. Start a new run with a lower optim.optimizer.lr"
        )

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if not all(tensor.isfinite().all() for tensor in _list_float_tensors(self)):
            raise self.build_divergence_error()
        budget = self.budget
        spec = replace(self.spec, origin=self.spec.origin | {"steps": budget.step})
        checkpoint |= describe_model(self.model_node, spec)
        checkpoint["budget"] = {"step": budget.step, "elapsed": budget.elapsed, "finished": budget.finished}

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.spec = ModelSpec.from_json(checkpoint[METADATA_KEY]["spec"], RunDirectory.last_checkpoint)
        self.budget.step = checkpoint["budget"]["step"]
        self.budget.start_time -= checkpoint["budget"]["elapsed"]


def _list_float_tensors(module: torch.nn.Module) -> list[Tensor]:
    return [tensor for tensor in (*module.parameters(), *module.buffers()) if tensor.is_floating_point()]
