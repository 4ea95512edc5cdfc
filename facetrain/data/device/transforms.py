"""Rendering a batch of mosaics from the image pool, with static shapes and no host synchronization."""

from typing import NamedTuple

import torch
from torch import Tensor


class RenderParameters(NamedTuple):
    """Describes N mosaics that consist of C crops in all."""

    matrices: Tensor  # [C, 2, 3] float32, from a pixel's (column, row) in its crop to its (column, row) in the source
    sources: Tensor  # [C, 3] int64: the offset into the pool, width and height of the source, a pyramid level
    mosaics: Tensor  # [N, 3] int64: the index of the first crop, crops per row, crop size
    colors: Tensor  # [N, 3, 7] float32; see `color.sample_color_matrix`


def render_batch(pixels: Tensor, parameters: RenderParameters, size: int, fill: int) -> Tensor:
    """Return uint8 `[N, size, size, 3]`, sampled from the pool's uint8 `pixels [P, 3]` and color-jittered."""
    return apply_color_matrices(warp_crops(pixels, parameters, size, fill), parameters.colors)


def warp_crops(pixels: Tensor, parameters: RenderParameters, size: int, fill: int) -> Tensor:
    """Interpolate bilinearly, with the gray level `fill` outside the source."""
    first_crop, crops_per_row, crop_size = parameters.mosaics[:, :, None].unbind(1)
    coordinates = torch.arange(size, device=pixels.device)
    tile, local = coordinates // crop_size, (coordinates % crop_size).float()  # [N, size]
    crop = (first_crop + tile * crops_per_row)[:, :, None] + tile[:, None, :]  # [N, size, size]
    xx, xy, x0, yx, yy, y0 = (column[crop] for column in parameters.matrices.flatten(1).unbind(1))
    offset, width, height = (column[crop] for column in parameters.sources.unbind(1))
    x = xx * local[:, None, :] + xy * local[:, :, None] + x0
    y = yx * local[:, None, :] + yy * local[:, :, None] + y0

    def list_taps(position: Tensor, length: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Return the index and weight of both neighbors. One outside `[0, length)` has index 0 and weight 0."""
        low = position.floor()
        taps = (low.long(), 1 - (position - low)), (low.long() + 1, position - low)
        return [(index * (inside := (index >= 0) & (index < length)), weight * inside) for index, weight in taps]

    columns, result = list_taps(x, width), x.new_full((), fill + 0.5)
    for row, row_weight in list_taps(y, height):
        for column, column_weight in columns:
            values = pixels[offset + row * width + column].float() - fill
            result = torch.addcmul(result, values, (row_weight * column_weight)[..., None])
    return result.to(torch.uint8)


def apply_color_matrices(images: Tensor, colors: Tensor) -> Tensor:
    """Apply `colors [N, 3, 7]` to uint8 `images [N, H, W, 3]`."""
    values = images.float()
    bias = (colors[:, :, 3:6] * values.mean(dim=(1, 2))[:, None]).sum(dim=2) + colors[:, :, 6] + 0.5
    result = bias[:, None, None]
    for channel in range(3):  # elementwise, so that it fuses and autocast leaves it in float32
        result = torch.addcmul(result, values[..., channel, None], colors[:, None, None, :, channel])
    return result.clamp(0, 255).to(torch.uint8)
