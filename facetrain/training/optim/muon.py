"""Muon (Jordan et al., 2024) and AdamW on flat buffers, so that the number of kernels is independent of depth."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from itertools import groupby
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.optim.optimizer import ParamsT

NEWTON_SCHULZ_COEFFICIENTS, NEWTON_SCHULZ_STEPS = (3.4445, -4.7750, 2.0315), 5
UPDATE_RMS = 0.2  # about AdamW's, so that one learning rate serves both
ADAM_BETA2, ADAM_EPS = 0.99, 1e-8
ACCELERATOR_GRAM_MULTIPLE = 128  # padding costs an accelerator less than further kernel launches do


class Muon(torch.optim.Optimizer):
    """Applies orthogonalized Nesterov momentum to the groups with `use_muon`, and AdamW to the rest.

    Unlike `torch.optim.Muon`, it accepts convolution kernels, and orthogonalizes them in batches. A group's `lr` may
    be a float or a scalar tensor. All groups share `momentum`. A step never synchronizes with the host.

    Attributes:
        compile_function: Wraps `FlatState.compute_updates`, which takes no arguments and has static shapes.
    """

    def __init__(self, params: ParamsT, lr: float | Tensor, weight_decay: float = 0.0, momentum: float = 0.9) -> None:
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay, "momentum": momentum, "use_muon": False})
        self.compile_function: Callable[[Callable[[], None]], Callable[[], None]] = lambda function: function
        self._flat: FlatState | None = None

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self._flat = None

    def step(self, closure: Callable[[], float] | None = None) -> float | None:  # type: ignore[override]
        loss = closure() if closure else None
        groups = [(group, [p for p in group["params"] if p.grad is not None]) for group in self.param_groups]
        use_muon = {parameter: group["use_muon"] for group, parameters in groups for parameter in parameters}
        if not use_muon:
            return loss
        with torch.no_grad():
            if self._flat is None or self._flat.update_views.keys() != use_muon.keys():
                self._flat = FlatState(use_muon, self.state, self.defaults["momentum"])
                self._compute_updates = self.compile_function(self._flat.compute_updates)
            flat = self._flat
            gradients: list[Any] = [parameter.grad for parameter in flat.update_views]
            torch._foreach_copy_(flat.gradient_views, gradients)
            self._compute_updates()
            for group, parameters in groups:
                if parameters:
                    updates = [flat.update_views[parameter] for parameter in parameters]
                    torch._foreach_mul_(updates, group["lr"])
                    if group["weight_decay"]:
                        torch._foreach_mul_(parameters, 1 - group["lr"] * group["weight_decay"])
                    torch._foreach_sub_(parameters, updates)
        return loss


class FlatState(torch.nn.Module):
    """Holds the matrices, sorted by shape, and then AdamW's parameters, in one buffer for each kind of state.

    The entries of `state` are copied in and replaced by views, so an optimizer's state dict stays per parameter.
    """

    gradients: Tensor
    updates: Tensor
    means: Tensor
    squares: Tensor
    step_count: Tensor

    def __init__(self, use_muon: Mapping[Tensor, bool], state: Mapping[Tensor, Any], momentum: float) -> None:
        super().__init__()
        matrices = sorted((p for p in use_muon if use_muon[p]), key=_get_matrix_shape)
        others = [p for p in use_muon if not use_muon[p]]
        parameters, self.momentum = matrices + others, momentum
        self.batch_shapes = [(len(list(run)), *shape) for shape, run in groupby(map(_get_matrix_shape, matrices))]
        self.gram_multiple = 1 if parameters[0].is_cpu else ACCELERATOR_GRAM_MULTIPLE

        def allocate_views(name: str, members: list[Tensor]) -> list[Tensor]:
            sizes = [parameter.numel() for parameter in members]
            self.register_buffer(name, parameters[0].new_zeros(sum(sizes)))  # CUDA graphs treat buffers as static
            parts = zip(self.get_buffer(name).split(sizes) if sizes else (), members, strict=True)
            return [part.as_strided(parameter.shape, parameter.stride()) for part, parameter in parts]

        self.gradient_views = allocate_views("gradients", parameters)
        self.update_views = dict(zip(parameters, allocate_views("updates", parameters), strict=True))
        self.register_buffer("step_count", parameters[0].new_zeros(()))
        for key, members, views in (
            ("mean", parameters, allocate_views("means", parameters)),
            ("square", others, allocate_views("squares", others)),
            ("step", others, [self.step_count] * len(others)),
        ):
            for parameter, view in zip(members, views, strict=True):
                if key in state[parameter]:
                    view.copy_(state[parameter][key])
                state[parameter][key] = view

    def compute_updates(self) -> None:
        """Advance the moments by `gradients`, and write the updates for a learning rate of 1 to `updates`."""
        sizes = [count * rows * columns for count, rows, columns in self.batch_shapes]
        matrix_length = sum(sizes)
        self.means.lerp_(self.gradients, 1 - self.momentum)
        self.squares.lerp_(self.gradients[matrix_length:].square(), 1 - ADAM_BETA2)
        self.step_count.add_(1)
        denominator = (self.squares / (1 - ADAM_BETA2**self.step_count)).sqrt() + ADAM_EPS
        adam_updates = self.means[matrix_length:] / (1 - self.momentum**self.step_count) / denominator

        nesterov = self.gradients[:matrix_length].lerp(self.means[:matrix_length], self.momentum)
        parts = zip(nesterov.split(sizes) if sizes else (), self.batch_shapes, strict=True)
        batches = orthogonalize_matrices([part.view(shape) for part, shape in parts], self.gram_multiple)
        matrix_updates = [batch.flatten() * (UPDATE_RMS * max(batch.shape[1:]) ** 0.5) for batch in batches]
        self.updates.copy_(torch.cat([*matrix_updates, adam_updates]))


def orthogonalize_matrices(batches: list[Tensor], gram_multiple: int = 1) -> list[Tensor]:
    """Bring the singular values of each matrix in each batch `[B, rows, columns]` close to 1.

    A Newton-Schulz step multiplies X by a polynomial in its Gram matrix. All steps are therefore taken on that, and X,
    which for a 3x3 kernel is nine times as large, is multiplied once. Gram matrices are zero-padded to a multiple of
    `gram_multiple`, and those of equal size are iterated together.
    """
    indices_by_size, results = defaultdict(list), list(batches)
    for index, batch in enumerate(batches):
        indices_by_size[-(-min(batch.shape[1:]) // gram_multiple) * gram_multiple].append(index)
    for size, indices in indices_by_size.items():
        is_wide = [batches[index].shape[1] <= batches[index].shape[2] for index in indices]
        wide = [batches[index] if flag else batches[index].mT for index, flag in zip(indices, is_wide, strict=True)]
        grams = torch.cat([F.pad(x @ x.mT, (0, size - x.shape[1]) * 2) for x in wide])
        factors = _iterate_newton_schulz(grams).split([len(x) for x in wide])
        for index, flag, x, padded_factor in zip(indices, is_wide, wide, factors, strict=True):
            factor = padded_factor[:, : x.shape[1], : x.shape[1]]
            results[index] = factor @ x if flag else x.mT @ factor.mT
    return results


def _iterate_newton_schulz(grams: Tensor) -> Tensor:
    """Given `X @ X.T` as `[B, n, n]`, return the factors Q for which `Q @ X` is about orthogonal."""
    a, b, c = NEWTON_SCHULZ_COEFFICIENTS
    squared_norms = grams.diagonal(dim1=1, dim2=2).sum(1)[:, None, None] + 1e-24
    grams, factors = grams / squared_norms, squared_norms.rsqrt()
    constant_term = a * torch.eye(grams.shape[1], device=grams.device)
    for step in range(NEWTON_SCHULZ_STEPS):
        polynomials = torch.baddbmm(grams, grams, grams, beta=b, alpha=c).add_(constant_term)
        factors = polynomials @ factors if step else polynomials * factors
        if step < NEWTON_SCHULZ_STEPS - 1:
            grams = polynomials @ grams @ polynomials
    return factors


def _get_matrix_shape(parameter: Tensor) -> tuple[int, int]:
    """The order of the columns, which depends on the memory format, does not affect orthogonalization."""
    return len(parameter), parameter.numel() // len(parameter)
