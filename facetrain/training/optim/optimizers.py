"""The parameter groups of a recipe, and Paddle's RMSProp."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import ParamsT

PREDICTOR_PREFIXES = ("head.", "class_head.", "roi_head.predictors.", "mask_head.predictor.")


def build_parameter_groups(
    network: nn.Module,
    backbone_lr_scale: float,
    head_bias_lr_scale: float,
    roi_lr_scale: float = 1.0,
    head_lr_scale: float = 1.0,
) -> list[dict[str, Any]]:
    """Group the parameters by `lr_scale`, a learning-rate multiplier, by `use_muon` and by weight decay.

    `use_muon` is set for kernels that are neither depthwise nor predictors. Vectors get no weight decay.
    """
    kernel_scales = {"backbone": backbone_lr_scale, "head": head_lr_scale, "roi_head": roi_lr_scale}
    vector_scales = {"head": head_bias_lr_scale, "roi_head": roi_lr_scale}
    groups = defaultdict(list)
    for name, parameter in network.named_parameters():
        if not parameter.requires_grad:
            continue
        is_kernel = parameter.ndim > 1
        lr_scale = (kernel_scales if is_kernel else vector_scales).get(name.partition(".")[0], 1.0)
        use_muon = is_kernel and parameter.shape[1] > 1 and not name.startswith(PREDICTOR_PREFIXES)
        groups[lr_scale, is_kernel, use_muon].append(parameter)
    return [
        {"params": parameters, "lr_scale": lr_scale, "use_muon": use_muon}
        | ({} if is_kernel else {"weight_decay": 0.0})
        for (lr_scale, is_kernel, use_muon), parameters in groups.items()
    ]


class RMSProp(torch.optim.Optimizer):
    """RMSProp with epsilon inside the square root, as in Paddle. Unlike torch's, it damps small gradients."""

    def __init__(
        self, params: ParamsT, lr: float, weight_decay: float = 0.0, rho: float = 0.95, eps: float = 1e-6
    ) -> None:
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay, "rho": rho, "eps": eps})

    def step(self, closure: Callable[[], float] | None = None) -> float | None:  # type: ignore[override]
        loss = closure() if closure else None
        with torch.no_grad():
            for group in self.param_groups:
                if parameters := [parameter for parameter in group["params"] if parameter.grad is not None]:
                    self._update_parameters(group, parameters)
        return loss

    def _update_parameters(self, group: dict[str, Any], parameters: list[Any]) -> None:
        for parameter in parameters:
            if "square" not in self.state[parameter]:
                self.state[parameter]["square"] = torch.zeros_like(parameter)
        squares = [self.state[parameter]["square"] for parameter in parameters]
        gradients = torch._foreach_add([p.grad for p in parameters], parameters, alpha=group["weight_decay"])
        torch._foreach_lerp_(squares, torch._foreach_mul(gradients, gradients), 1 - group["rho"])
        denominators = torch._foreach_sqrt(torch._foreach_add(squares, group["eps"]))
        torch._foreach_addcdiv_(parameters, gradients, denominators, value=-group["lr"])
