"""Decoding image files, and what the copies of `detect` keep of them."""

import io
import subprocess
import sys
import zipfile
from pathlib import Path

import cv2
import numpy as np
import pillow_heif
import pytest
from PIL import ExifTags, Image, ImageCms, ImageOps, ImageSequence, PngImagePlugin
from support.helpers import PORTRAIT, build_covered_mask
from support.media import SMALL_PORTRAIT, load_detector, read_records

import facetrain
from facetrain.core import image_io
from facetrain.core.image_io import convert_to_rgb, read_image, read_image_size

BLANK = Image.new("RGB", SMALL_PORTRAIT.size, "white")
FACE_REGION = np.s_[35:80, 48:84]
XMP = b'<x:xmpmeta><rdf:Description tiff:Orientation="6"/></x:xmpmeta>'
PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()


@pytest.fixture(scope="module")
def detector():
    return load_detector()


def encode(image, image_format, **options):
    image.save(buffer := io.BytesIO(), image_format, **options)
    return buffer.getvalue()


def measure_detail(pixels):
    return np.abs(np.diff(np.asarray(pixels, float)[FACE_REGION], 2, axis=0)).mean()


def assert_close(actual, expected, tolerance=3):
    assert np.shape(actual) == np.shape(expected)
    assert np.abs(np.asarray(actual, float) - expected).mean() < tolerance


def test_every_file_of_a_directory_is_processed_reported_or_counted(command):
    Path("in").mkdir()
    for name in ("a.avif", "a.jp2", "a.jpe", "a.tga", "a.gif", "a.qoi"):
        SMALL_PORTRAIT.save(f"in/{name}")
    pillow_heif.from_pillow(SMALL_PORTRAIT).save("in/a.HEIC", enc_params={"preset": "ultrafast"})
    SMALL_PORTRAIT.save("in/no_suffix", "JPEG")
    SMALL_PORTRAIT.save("in/raw.nef", "TIFF", tiffinfo={ExifTags.Base.NewSubfileType: 1})  # the preview comes first
    SMALL_PORTRAIT.save("in/print.eps")
    Path("in/a.jxl").write_bytes(b"\xff\x0a" + bytes(99))
    Path("in/raw.orf").write_bytes(b"IIRO\x08" + bytes(99))
    Path("in/label.txt").write_text("0 0.5 0.5 0.2 0.2")
    with zipfile.ZipFile("in/backup.zip", "w") as archive:
        archive.write(PORTRAIT)
    printed = command("detect", "in", "--blur", "--runtime", "onnxruntime", status=1)
    by_name = {Path(record["path"]).name: record for record in read_records()}
    unsupported = {name for name, record in by_name.items() if record.get("unsupported")}
    assert unsupported == {"raw.nef", "a.jxl", "raw.orf"} and "3 unsupported" in printed.err
    assert all(f"{name} is unsupported" in printed.err for name in unsupported)
    assert [len(record["faces"]) for name, record in by_name.items() if name not in unsupported] == [1] * 8
    assert all(text in printed.out for text in ("1 .txt", "1 .zip", "1 .eps"))
    copies = list(Path("output/detect/blurred").iterdir())
    assert len(copies) == 8 and all(
        measure_detail(read_image(path)) < 0.3 * measure_detail(SMALL_PORTRAIT) for path in copies
    )


def test_heic_without_its_plugin_names_the_install_and_jpeg_loads_no_plugin():
    Path("a.heic").write_bytes(b"\0\0\0\x18ftypheic" + bytes(99))
    script = f"""
import sys
sys.modules["pillow_heif"] = None
from facetrain.core.image_io import convert_to_rgb
convert_to_rgb({str(PORTRAIT)!r})
assert "PIL.AvifImagePlugin" not in sys.modules
convert_to_rgb("a.heic")"""
    stderr = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
    assert stderr.strip().endswith("a.heic is unsupported: HEIC needs a plugin; run: pip install pillow-heif")


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP"])
def test_bytes_and_file_objects_decode_as_the_file_does(image_format, detector):
    (exif := Image.Exif())[ExifTags.Base.Orientation] = 6
    Path("a").write_bytes(content := encode(SMALL_PORTRAIT.rotate(90, expand=True), image_format, exif=exif))
    expected = detector("a")
    with Path("a").open("rb") as file:
        for image in (content, bytearray(content), io.BytesIO(content), file, file):
            np.testing.assert_array_equal(detector(image).boxes, expected.boxes)
    assert len(expected) == 1
    for image, message in ((content[:-200], "bytes is"), (b"", "of 0 bytes"), (io.StringIO("a"), "opened with 'rb'")):
        with pytest.raises(facetrain.FacetrainError, match=message):
            detector(image)


def test_image_suffixes_are_those_that_can_be_decoded():
    assert {".jpg", ".jfif", ".pgm", ".tif", ".avif", ".heic"} <= image_io.IMAGE_SUFFIXES
    assert not {".mpg", ".pdf", ".eps", ".h5"} & image_io.IMAGE_SUFFIXES


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"restart_marker_rows": 1}])
def test_jpeg_with_missing_data_before_its_end_marker_is_refused(options, capfd):
    exif = b"Exif\0\0" + encode(BLANK, "JPEG")  # markers that are not the image's own
    content = encode(Image.open(PORTRAIT), "JPEG", exif=exif, **options)
    for kept_fraction, tail_size in ((0.15, 2), (0.3, 2), (0.5, 2), (0.2, len(content) // 10)):
        Path("a.jpg").write_bytes(content[: int(len(content) * kept_fraction)] + content[-tail_size:])
        with pytest.raises(facetrain.FacetrainError, match=r"a\.jpg is truncated"):
            read_image(Path("a.jpg"))
    padded = ImageOps.expand(SMALL_PORTRAIT, 40, (128, 128, 128))  # whole, though it ends in the decoder's fill color
    Path("a.jpg").write_bytes(encode(padded, "JPEG", exif=exif, quality=95, **options) + b"trailer\xff\xd9")
    capfd.readouterr()
    assert_close(read_image(Path("a.jpg")), padded)
    assert not capfd.readouterr().err


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
@pytest.mark.parametrize("mode", ["L", "RGB"])
@pytest.mark.parametrize("bit_depth", [10, 12, 14, 16])
def test_unscaled_sensor_values_fill_the_8_bit_range(name, mode, bit_depth):
    samples = np.atleast_3d(SMALL_PORTRAIT.convert(mode)).astype(np.uint16) << (bit_depth - 8)
    cv2.imwrite(name, samples[..., ::-1])
    np.testing.assert_array_equal(read_image(Path(name)), SMALL_PORTRAIT.convert(mode).convert("RGB"))


@pytest.mark.parametrize("name", ["xmp.jpg", "xmp.webp", "xmp.png", "exif.tif", "exif.avif", "exif.png", "late.png"])
def test_size_and_pixels_follow_the_orientation_wherever_it_is_stored(name):
    (exif := Image.Exif())[ExifTags.Base.Orientation] = 6
    (text := PngImagePlugin.PngInfo()).add_itxt("XML:com.adobe.xmp", XMP)
    options = {"xmp": XMP, "pnginfo": text} if name.startswith("xmp") else {"exif": exif}
    SMALL_PORTRAIT.rotate(90, expand=True).save(
        path := Path(name), **options, **{} if "tif" in name else {"quality": 98}
    )
    if name == "late.png":
        content = path.read_bytes()
        start, end = content.index(b"eXIf") - 4, content.index(b"IDAT") - 4
        path.write_bytes(content[:start] + content[end:-12] + content[start:end] + content[-12:])
    assert read_image_size(path) == SMALL_PORTRAIT.size
    assert_close(read_image(path), SMALL_PORTRAIT)
    assert_close(convert_to_rgb(Image.open(path)), SMALL_PORTRAIT)


@pytest.mark.parametrize("name", ["a.png", "a.webp", "a.tif", "a.tga"])
def test_copies_keep_alpha_and_reveal_nothing_under_it(name, detector):
    pixels = np.array(SMALL_PORTRAIT.convert("RGBA"))
    pixels[85:, :, 3], pixels[:5, :, 3] = 0, 100
    Image.fromarray(pixels).save(name, lossless=True, exact=True)
    summary = facetrain.detect_files(detector, name, "out", blur=True, draw=True, crop=True, margin=1)
    (blurred,), (drawn,) = ([np.array(Image.open(p)) for p in Path("out", d).iterdir()] for d in ("blurred", "drawn"))
    is_kept = ~build_covered_mask(read_records("out")[0]) & (pixels[..., 3] > 0)
    assert is_kept[:5].mean() > 0.5
    np.testing.assert_array_equal(blurred[is_kept], pixels[is_kept])
    np.testing.assert_array_equal(blurred[..., 3] > 0, pixels[..., 3] > 0)
    assert not summary.lost and not blurred[85:].any() and not drawn[100:].any()
    erased_path = Path(f"erased_{name}")
    Image.fromarray(pixels * (pixels[..., 3:] > 0)).save(erased_path, lossless=True, exact=True)
    facetrain.detect_files(detector, erased_path, "expected", crop=True, margin=1)
    crop, expected = (read_image(next(Path(directory, "crops").iterdir())) for directory in ("out", "expected"))
    np.testing.assert_array_equal(crop, expected)  # the transparent pixels' colors have no effect
    x1, y1, x2, y2 = read_records("out")[0]["faces"][0]["box"]
    first_transparent_row = round(len(crop) * (0.5 + (85 - (y1 + y2) / 2) / (3 * max(x2 - x1, y2 - y1))))
    assert crop[first_transparent_row + 16 :].max() < 8  # JPEG's ringing extends over one 16-pixel block
    for image in (name, Image.open(name), pixels):
        assert not facetrain.blur(image, facetrain.Detections.empty())[85:].any()


def test_a_face_in_the_alpha_channel_is_blurred_too(detector):
    Image.fromarray(np.dstack([SMALL_PORTRAIT, np.maximum(1, SMALL_PORTRAIT.convert("L"))])).save("a.png")
    facetrain.detect_files(detector, "a.png", "out", blur=True)
    assert measure_detail(Image.open("out/blurred/a.png").getchannel("A")) < 0.2 * measure_detail(SMALL_PORTRAIT)


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.webp", "a.tif", "a.avif"])
def test_copies_and_crops_keep_the_icc_profile(name, detector):
    SMALL_PORTRAIT.save(name, icc_profile=PROFILE)
    assert not facetrain.detect_files(detector, name, "out", blur=True, crop=True).lost
    for path in (f"out/blurred/{name}", f"out/crops/{name}_0.jpg"):
        assert Image.open(path).info["icc_profile"] == PROFILE


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.tif"])
def test_a_copy_keeps_the_resolution(name, detector):
    SMALL_PORTRAIT.save(name, dpi=(300, 600))
    facetrain.detect_files(detector, name, "out", draw=True)
    np.testing.assert_allclose(np.array(Image.open(f"out/drawn/{name}").info["dpi"], float), (300, 600), atol=0.01)


def test_a_png_copy_keeps_its_color_chunks(detector):
    (chunks := PngImagePlugin.PngInfo()).add(b"cICP", bytes([9, 18, 0, 1]))
    SMALL_PORTRAIT.save("a.png", pnginfo=chunks)
    facetrain.detect_files(detector, "a.png", "out", draw=True)
    assert b"cICP" + bytes([9, 18, 0, 1]) in Path("out/drawn/a.png").read_bytes()


@pytest.mark.parametrize("name", ["a.tif", "a.webp", "a.png", "a.gif", "a.avif"])
def test_every_frame_is_searched_and_copied(name, detector):
    durations = [100, 200, 300]
    BLANK.copy().save(
        name, save_all=True, append_images=[SMALL_PORTRAIT.copy(), ImageOps.invert(BLANK)], duration=durations, loop=2
    )
    summary = facetrain.detect_files(detector, name, "out", blur=True, crop=True)
    assert [(record["frame"], len(record["faces"])) for record in read_records("out")] == [(0, 0), (1, 1), (2, 0)]
    assert summary.without_faces == [] and Path(f"out/crops/{name}_000001_0.jpg").exists()
    first, second, third = (frame.convert("RGB") for frame in ImageSequence.Iterator(Image.open(f"out/blurred/{name}")))
    assert np.min(first) > 250 and measure_detail(second) < 0.3 * measure_detail(SMALL_PORTRAIT) and np.max(third) < 10
    assert name == "a.tif" or [frame.info["duration"] for frame in (first, second, third)] == durations
    assert first.info.get("loop") == Image.open(name).info.get("loop")


def test_what_a_copy_cannot_hold_is_announced(command):
    cv2.imwrite("deep.png", np.array(SMALL_PORTRAIT, np.uint16) * 257)
    SMALL_PORTRAIT.save("preview.jpg", "MPO", save_all=True, append_images=[SMALL_PORTRAIT.copy()])
    SMALL_PORTRAIT.convert("CMYK").save("print.jpg", icc_profile=PROFILE.replace(b"RGB ", b"CMYK", 1))
    printed = command("detect", "deep.png", "preview.jpg", "print.jpg", "--draw", "--runtime", "onnxruntime")
    expected = {
        "deep.png": "bit depth above 8",
        "preview.jpg": "embedded previews, gain maps or layers",
        "print.jpg": "ICC profile",
    }
    assert {record["path"]: record["lost"] for record in read_records()} == {
        key: [loss] for key, loss in expected.items()
    }
    assert all(f"{name}: {loss}" in printed.err for name, loss in expected.items())


def test_blurred_lists_the_changed_pixels_and_the_summary_names_images_without_faces(command):
    SMALL_PORTRAIT.save("face.png")
    BLANK.save("wall.png")
    printed = command("detect", "face.png", "wall.png", "--blur", "--runtime", "onnxruntime")
    with_face, without_face = read_records()
    assert without_face["blurred"] == [] and "wall.png" in printed.out and "face.png" not in printed.out
    is_listed = np.zeros(SMALL_PORTRAIT.size[::-1], bool)
    for x1, y1, x2, y2 in with_face["blurred"]:
        is_listed[y1:y2, x1:x2] = True
    is_changed = (read_image(Path("output/detect/blurred/face.png")) != SMALL_PORTRAIT).any(axis=2)
    assert not is_changed[~is_listed].any() and is_changed[is_listed].mean() > 0.95
