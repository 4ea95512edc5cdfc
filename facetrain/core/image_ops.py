"""Resizing, padding and rotating images."""

import cv2
import numpy as np

ROTATE_CODES = {1: cv2.ROTATE_90_CLOCKWISE, 2: cv2.ROTATE_180, 3: cv2.ROTATE_90_COUNTERCLOCKWISE}
PADDING_MODES = {"constant": cv2.BORDER_CONSTANT, "symmetric": cv2.BORDER_REFLECT}  # named as in `numpy.pad`


def resize_image(image: np.ndarray, scale: float) -> np.ndarray:
    """Scale the width and the height, to at least one pixel, without aliasing."""
    size = max(1, round(image.shape[1] * scale)), max(1, round(image.shape[0] * scale))
    while image.shape[1] > 2 * size[0] and image.shape[0] > 2 * size[1]:
        image = halve_image(image)
    return image if size == image.shape[1::-1] else cv2.resize(image, size, interpolation=cv2.INTER_LINEAR)


def halve_image(image: np.ndarray) -> np.ndarray:
    """The mean of each 2x2 block of an image of at least 2x2 pixels. Coordinates halve exactly, also at odd sizes."""
    return cv2.resize(image, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)


def rotate_quarter_turns(image: np.ndarray, turn_count: int) -> np.ndarray:
    """Rotate clockwise by `90 * turn_count` degrees, several times faster than a copy of `np.rot90`."""
    return cv2.rotate(image, ROTATE_CODES[turn_count % 4]) if turn_count % 4 else image


def convert_to_pixel_centers(matrix: np.ndarray) -> np.ndarray:
    """An affine `[2, 3]` as OpenCV takes it. In facetrain pixel 0 spans 0..1; in OpenCV it is centered on 0."""
    (a, b, x), (c, d, y) = matrix.tolist()
    return np.array([[a, b, x + (a + b - 1) / 2], [c, d, y + (c + d - 1) / 2]])


def pad_image(image: np.ndarray, height_step: int, width_step: int, mode: str) -> np.ndarray:
    """Pad below and to the right, up to multiples of the steps, with black or with the image's reflection."""
    bottom, right = -image.shape[0] % height_step, -image.shape[1] % width_step
    if bottom or right:
        return cv2.copyMakeBorder(image, 0, bottom, 0, right, PADDING_MODES[mode], value=(0, 0, 0))
    return np.ascontiguousarray(image)
