"""A second pass over a downscaled copy of the input, inside the graph.

A 500-pixel face needs a receptive field and training crops of that size, each costing as much as a hundred small
faces. At a quarter of the size it is an ordinary face, and the pass costs a sixteenth of the first.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from facetrain.models.layers import convolve_patches

# `boxes [N, K, 4]` in pixels and `scores [N, K]`; optionally `landmarks [N, K, 5, 2]` and `class_ids [N, K]`
CandidateTensors = dict[str, Tensor]

PIXELS_PER_PATCH = 4


@dataclass(frozen=True)
class DownscaledPass:
    """Reruns the network at `1 / downscale_factor` scale, and keeps boxes at least `min_face_size` pixels high."""

    downscale_factor: int = 4
    min_face_size: float = 64

    def extend_candidates(
        self, candidates: CandidateTensors, detect: Callable[[Tensor], CandidateTensors], images: Tensor, stride: int
    ) -> CandidateTensors:
        """Append to `candidates` the result of `detect` on the downscaled `images [N, H, W, 3]`."""
        downscaled = self._downscale(images, stride)
        bottom, right = ((size + stride - 1) // stride * stride - size for size in downscaled.shape[1:3])
        added = detect(F.pad(downscaled, (0, 0, 0, right, 0, bottom)))
        added |= {name: added[name] * self.downscale_factor for name in ("boxes", "landmarks") if name in added}
        heights = added["boxes"][..., 3] - added["boxes"][..., 1]
        added["scores"] = added["scores"] * (heights - self.min_face_size).clamp(0, 1)
        return {name: torch.cat([values, added[name]], dim=1) for name, values in candidates.items()}

    def _downscale(self, images: Tensor, stride: int) -> Tensor:
        """Average-pool `images [N, H, W, 3]`, whose H and W are multiples of `stride`.

        Runtimes convolve three channels faster than they pool them, and faster with more outputs. So one convolution
        returns up to `PIXELS_PER_PATCH` adjacent pixels as channels.
        """
        factor, pixel_count = self.downscale_factor, math.gcd(PIXELS_PER_PATCH, stride // self.downscale_factor)
        identity = torch.eye(3 * pixel_count, device=images.device).unflatten(1, (pixel_count, 3)).mT
        weight = identity.repeat_interleave(factor, dim=2)[:, :, None].repeat(1, 1, factor, 1) / factor**2
        means = convolve_patches(images.float(), weight).permute(0, 2, 3, 1)
        return means.reshape(*means.shape[:2], -1, 3)
