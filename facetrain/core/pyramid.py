"""Resampling regions of an image at any scale, without aliasing. Pixel (0, 0) spans 0..1 on both axes."""

import math

import cv2
import numpy as np

from facetrain.core.image_ops import convert_to_pixel_centers, halve_image

MAX_REMAP_ROWS = 32_000  # OpenCV takes fewer than 32,767


class Pyramid:
    """An image and its lazily computed halvings, so that no resampling downscales by more than 2."""

    def __init__(self, image: np.ndarray) -> None:
        self.levels = {0: image}
        self.size = image.shape[1], image.shape[0]

    def get_level(self, depth: int) -> np.ndarray:
        if depth not in self.levels:
            self.levels[depth] = halve_image(self.get_level(depth - 1))
        return self.levels[depth]

    def select_level(self, downscale_factor: float) -> int:
        """Return the index of the level to resample from."""
        return max(0, int(math.log2(min(downscale_factor, *self.size))))

    def resize(self, width: int, height: int) -> np.ndarray:
        return cv2.resize(self.get_level(self.select_level(self.size[0] / width)), (width, height))

    def warp(self, matrix: np.ndarray, crop: np.ndarray, fill: int) -> None:
        """Write the warped image into `crop`, which may be a view of a larger array."""
        (a, b, _), (c, d, _) = matrix.tolist()
        depth = self.select_level(abs(a * d - b * c) ** -0.5)
        centered = convert_to_pixel_centers(matrix * (2**depth, 2**depth, 1))
        cv2.warpAffine(self.get_level(depth), centered, crop.shape[1::-1], crop, borderValue=(fill,) * 3)

    def resample_patches(self, windows: np.ndarray, size: int, border: int = cv2.BORDER_CONSTANT) -> np.ndarray:
        """Resample each box of `windows [N, 4]` to a square of `size` pixels, in batches."""
        patches = np.empty((len(windows), size, size, *self.levels[0].shape[2:]), np.uint8)
        depths = np.array(
            [self.select_level(max(1, width / size)) for width in (windows[:, 2] - windows[:, 0]).tolist()]
        )
        steps = (np.arange(size, dtype=np.float32) + 0.5) / size
        for depth in np.unique(depths).tolist():
            indices = np.flatnonzero(depths == depth)
            for chunk in np.array_split(indices, len(indices) * size // MAX_REMAP_ROWS + 1):
                x1, y1, x2, y2 = (windows[chunk] / 2**depth - 0.5).astype(np.float32).T[..., None]
                map_x = (x1 + steps * (x2 - x1)).repeat(size, axis=0)
                map_y = (y1 + steps * (y2 - y1)).reshape(-1, 1).repeat(size, axis=1)
                stacked = cv2.remap(self.get_level(depth), map_x, map_y, cv2.INTER_LINEAR, borderMode=border)
                patches[chunk] = stacked.reshape(-1, *patches.shape[1:])
        return patches
