"""Image headers, against Pillow's decoder."""

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps

from facetrain.datasets.image_info import read_image_info

IMAGE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (24, 40, 3), np.uint8))


@pytest.mark.parametrize("orientation", [1, 3, 6])
@pytest.mark.parametrize("metadata", ["<", ">", "xmp"])
@pytest.mark.parametrize("options", [{}, {"progressive": True, "icc_profile": bytes(70_000)}], ids=["plain", "long"])
def test_jpeg_size_and_orientation_are_those_of_the_displayed_image(orientation, metadata, options, tmp_path):
    exif = Image.Exif()
    exif.endian, exif[ExifTags.Base.Orientation] = metadata, orientation
    tags = {"xmp": f'<x tiff:Orientation="{orientation}"/>'.encode()} if metadata == "xmp" else {"exif": exif}
    IMAGE.save(path := tmp_path / "a.jpg", **tags, **options)
    info = read_image_info(path)
    with Image.open(path) as image:
        assert (info.width, info.height) == ImageOps.exif_transpose(image).size
    assert (info.orientation, info.byte_count, info.error) == (orientation, path.stat().st_size, None)


@pytest.mark.parametrize("suffix", [".jpg", ".png"])
@pytest.mark.parametrize("byte_count", [0, 3, 30, 170, 800])
def test_truncated_file_has_an_error_that_names_it(suffix, byte_count, tmp_path):
    IMAGE.save(path := tmp_path / f"a{suffix}")
    path.write_bytes(path.read_bytes()[:byte_count] + b"\xff\xd9" * (byte_count < 200))
    assert str(path) in read_image_info(path).error
