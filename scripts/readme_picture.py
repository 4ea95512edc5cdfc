"""Make the README's picture from scikit-image's astronaut, a NASA photograph in the public domain."""

from pathlib import Path

import numpy as np

import facetrain
from facetrain.core.image_io import get_sample_image_path, read_image, write_image

PANEL_SIZE = 256


def main() -> None:
    image = read_image(get_sample_image_path("astronaut.png"))[:PANEL_SIZE, 96 : 96 + PANEL_SIZE]
    faces = facetrain.load()(image)
    panels = [facetrain.draw(image, faces), facetrain.align(image, faces, PANEL_SIZE)[0], facetrain.blur(image, faces)]
    gap = np.full((PANEL_SIZE, 8, 3), 255, np.uint8)
    write_image(Path("docs/example.jpg"), np.hstack([panels[0], gap, panels[1], gap, panels[2]]))


if __name__ == "__main__":
    main()
