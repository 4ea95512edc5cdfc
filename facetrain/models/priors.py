"""Priors: the reference positions and sizes to which a dense network's offsets are relative."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

import torch
from torch import Tensor, nn

from facetrain.core.errors import FacetrainError
from facetrain.models.constants import create_constant


class PriorGenerator(nn.Module):
    """Generates a grid of square priors for each level.

    Args:
        strides: Pixels per cell on each level.
        sizes: The anchor sizes on each level. None is anchor-free: one point at the center of each cell, with the
            stride as its size.
        densities: For each size, d tiles that anchor d x d times in a cell (FaceBoxes). Default: 1.
    """

    def __init__(
        self,
        strides: Sequence[int],
        sizes: Sequence[Sequence[float]] | None = None,
        densities: Sequence[Sequence[int]] | None = None,
    ) -> None:
        super().__init__()
        self.strides, self.anchored = list(strides), sizes is not None
        sizes = sizes or [[stride] for stride in strides]
        densities = densities or [[1] * len(level) for level in sizes]
        if len(sizes) != len(strides) or [len(level) for level in sizes] != [len(level) for level in densities]:
            raise FacetrainError("priors need a list of sizes for each stride, and a density for each size")
        self.cells = [  # x, y and size of each anchor within a cell
            [
                ((column + 0.5) * stride / density, (row + 0.5) * stride / density, float(size))
                for size, density in zip(level_sizes, level_densities, strict=True)
                for row, column in product(range(density), repeat=2)
            ]
            for stride, level_sizes, level_densities in zip(strides, sizes, densities, strict=True)
        ]
        self.per_cell = [len(cell) for cell in self.cells]

    def forward(self, levels: list[Tensor]) -> "PriorGrid":
        grids = []
        for level, stride, cell in zip(levels, self.strides, self.cells, strict=True):
            rows, columns = (torch.arange(size, device=level.device, dtype=torch.float32) for size in level.shape[2:])
            x_step, y_step, anchors = (
                create_constant(values, level.device) for values in ([stride, 0, 0], [0, stride, 0], cell)
            )
            grid = rows[:, None, None, None] * y_step + (columns[:, None, None] * x_step + anchors)
            grids.append(grid.flatten(0, 2))
        flat = torch.cat(grids)
        return PriorGrid(flat[:, :2], flat[:, 2:], self, [(level.shape[2], level.shape[3]) for level in levels])


@dataclass(frozen=True)
class AnchorTypes:
    """One row for each anchor of each level's cell, T in all. The anchors of one type form a regular grid."""

    origins: Tensor  # [T, 2], the center in the first cell
    sizes: Tensor  # [T, 1]
    strides: Tensor  # [T, 1]
    grid_sizes: Tensor  # [T, 2], columns and rows
    first_indices: Tensor  # [T], the prior index in the first cell
    index_steps: Tensor  # [T], the index difference between adjacent cells
    level_indices: Tensor  # [T]


@dataclass(frozen=True)
class PriorGrid:
    """The K priors of one input size, ordered by level, row, column and anchor."""

    centers: Tensor  # [K, 2]
    sizes: Tensor  # [K, 1]
    generator: PriorGenerator
    shapes: list[tuple[int, int]]  # rows and columns of each level

    def __len__(self) -> int:
        return len(self.centers)

    def get_boxes(self, indices: Tensor) -> Tensor:
        centers, half_sizes = self.centers[indices], self.sizes[indices] / 2
        return torch.cat([centers - half_sizes, centers + half_sizes], dim=-1)

    @property
    def anchor_types(self) -> AnchorTypes:
        geometry_rows, index_rows, offset = [], [], 0
        for level, (stride, cell) in enumerate(zip(self.generator.strides, self.generator.cells, strict=True)):
            rows, columns = self.shapes[level]
            geometry_rows += [(*anchor, stride) for anchor in cell]
            index_rows += [(columns, rows, offset + i, len(cell), level) for i in range(len(cell))]
            offset += rows * columns * len(cell)
        geometry = create_constant(geometry_rows, self.centers.device)
        indices = create_constant(index_rows, self.centers.device, torch.long)
        origins, sizes, strides = geometry.split([2, 1, 1], dim=1)
        return AnchorTypes(origins, sizes, strides, indices[:, :2], *indices[:, 2:].unbind(1))

    def near(self, points: Tensor, radius: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Find every pair of a point and a prior whose center is within `radius` of it on both axes.

        The cost is proportional to the number of such pairs, not to points times priors.

        Args:
            points: `[F, 2]`.
            radius: In pixels, broadcast to `[F, T, 2]` for T anchor types. A negative value matches nothing.

        Returns:
            The point index, prior index and anchor type index of each pair.
        """
        types = self.anchor_types
        starts, extents = (values.flatten(0, 1) for values in _find_windows(types, points, radius))  # [F * T, 2]
        counts = extents[:, 0] * extents[:, 1]
        window_indices = torch.repeat_interleave(counts)
        ranks = torch.arange(len(window_indices), device=points.device) - (counts.cumsum(0) - counts)[window_indices]
        point_indices, type_indices = window_indices // len(types.sizes), window_indices % len(types.sizes)
        x, y, widths = starts[window_indices, 0], starts[window_indices, 1], extents[window_indices, 0]
        return point_indices, _compute_prior_indices(types, type_indices, x, y, widths, ranks), type_indices

    def tabulate_near(self, points: Tensor, radius: Tensor, column_count: int | None) -> tuple[Tensor, Tensor]:
        """Return the pairs of `near` as a table with one row per point: prior indices `[F, C]`, and a validity mask.

        Args:
            column_count: C, which makes the shapes static; further pairs are dropped. None fits the longest row.
        """
        types = self.anchor_types
        starts, extents = _find_windows(types, points, radius)
        counts = extents[..., 0] * extents[..., 1]
        ends = counts.cumsum(dim=1)  # [F, T]
        if column_count is None:
            column_count = max(1, int(ends.max())) if len(points) else 1
        columns = torch.arange(column_count, device=points.device)
        type_indices = (columns >= ends[:, :-1, None]).sum(dim=1)  # [F, C]
        x, y, widths, first_columns = (
            values.gather(1, type_indices) for values in (*starts.unbind(2), extents[..., 0], ends - counts)
        )
        indices = _compute_prior_indices(types, type_indices, x, y, widths.clamp(min=1), columns - first_columns)
        is_valid = columns < ends[:, -1:]
        return torch.where(is_valid, indices, columns % len(self)), is_valid  # distinct padding spares atomic updates

    def mask_near(self, points: Tensor, radius: Tensor, image_indices: Tensor, image_count: int) -> Tensor:
        """Return the `[image_count, K]` mask of the priors that `near` finds for any point of each image.

        Each window adds 1 to a summed-area table through its four corners, so its size does not affect the cost.
        """
        starts, extents = _find_windows(self.anchor_types, points, radius)
        corners = torch.stack([starts, starts + extents], dim=3).split(self.generator.per_cell, dim=1)
        signs, masks = create_constant([1, -1, -1, 1], points.device), []
        for (rows, columns), level_corners in zip(self.shapes, corners, strict=True):
            anchor_count = level_corners.shape[1]
            x, y = level_corners[:, :, 0, None, :], level_corners[:, :, 1, :, None]  # broadcast to [F, A, 2, 2]
            cells = (image_indices[:, None, None, None] * (rows + 1) + y) * (columns + 1) + x
            indices = (cells * anchor_count + torch.arange(anchor_count, device=x.device)[:, None, None]).flatten()
            table = signs.new_zeros(image_count * (rows + 1) * (columns + 1) * anchor_count)
            table = table.index_add(0, indices, signs.repeat(len(points) * anchor_count))
            counts = table.view(image_count, rows + 1, columns + 1, anchor_count).cumsum(1).cumsum(2)
            masks.append((counts[:, :-1, :-1] > 0).flatten(1))
        return torch.cat(masks, dim=1)


def _find_windows(types: AnchorTypes, points: Tensor, radius: Tensor) -> tuple[Tensor, Tensor]:
    """Return the first cell and the number of cells, both `[F, T, 2]`, of the priors within `radius` of `points`."""
    offsets = points[:, None] - types.origins
    starts = ((offsets - radius) / types.strides).ceil().long().clamp(min=0).minimum(types.grid_sizes)
    ends = (((offsets + radius) / types.strides).floor().long() + 1).minimum(types.grid_sizes)
    return starts, (ends - starts).clamp(min=0)


def _compute_prior_indices(
    types: AnchorTypes, type_indices: Tensor, x: Tensor, y: Tensor, widths: Tensor, ranks: Tensor
) -> Tensor:
    """Return the prior at row-major position `ranks` of the windows that start in cell `(x, y)`."""
    rows = ranks // widths
    cells = (y + rows) * types.grid_sizes[:, 0][type_indices] + x + ranks - rows * widths
    return types.first_indices[type_indices] + cells * types.index_steps[type_indices]
