"""`detect` and the functions behind it: crops, alignment, blurring, and the safety of inputs."""

import os
import shutil
import subprocess
import sys
import zlib
from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import Image
from skimage.transform import SimilarityTransform
from support.helpers import PORTRAIT, PORTRAIT_FACE, read_directory_contents
from support.media import load_detector, read_records

import facetrain
from facetrain.core.alignment import LANDMARK_TEMPLATE, fit_similarity_transform
from facetrain.core.image_io import read_image, write_image
from facetrain.core.image_ops import resize_image

FACE = facetrain.Detections(PORTRAIT_FACE, np.ones(1, np.float32))


def copy_portrait(*names):
    for name in map(Path, names):
        name.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(PORTRAIT, name)


@pytest.mark.parametrize("scale", [0.05, 1, 12])
def test_a_crop_is_centered_with_its_margin_at_any_scale(scale):
    image = np.zeros((round(400 * scale), round(300 * scale), 3), np.uint8)
    x1, y1, x2, y2 = box = (np.array([20, 100, 100, 260]) * scale).round().astype(int)
    image[y1:y2, x1:x2] = 255
    (pixels,) = facetrain.crop(
        image, facetrain.Detections(box[None].astype(np.float32), np.ones(1)), size=60, margin=0.25
    )
    expected = np.zeros((60, 60), bool)
    expected[10:50, 20:40] = True
    assert np.count_nonzero((pixels[..., 0] > 127) != expected) <= 12


def test_shrinking_a_crop_does_not_alias():
    stripes = np.zeros((1200, 1200, 3), np.uint8)
    stripes[:, ::2] = 255
    faces = facetrain.Detections(np.array([[300, 300, 901, 901]], np.float32), np.ones(1))
    assert facetrain.crop(stripes, faces, size=50)[0].std() < 2


@pytest.mark.parametrize("seed", range(5))
def test_the_similarity_transform_matches_scikit_image(seed):
    points = np.random.default_rng(seed).uniform(0, 300, (5, 2))
    np.testing.assert_allclose(
        fit_similarity_transform(points, LANDMARK_TEMPLATE),
        SimilarityTransform.from_estimate(points, LANDMARK_TEMPLATE).params[:2],
        atol=1e-8,
    )


@pytest.mark.parametrize("angle", [-15, 0, 15])
def test_an_aligned_face_has_its_points_on_the_template(angle, data):
    detector = facetrain.load(data / "peers/scrfd/scrfd_2.5g_kps.onnx")  # the best landmarks available
    image = np.asarray(Image.open(PORTRAIT).rotate(angle))
    (pixels,) = facetrain.align(image, detector(image), size=224)
    detections = detector(np.pad(pixels, ((48, 48), (48, 48), (0, 0))))
    assert np.linalg.norm((detections.landmarks[0] - 48) / 2 - LANDMARK_TEMPLATE, axis=1).mean() < 5


@pytest.mark.parametrize("scale", [0.12, 1, 3])
def test_a_blurred_face_keeps_a_few_values_at_any_size_and_the_rest_is_untouched(scale):
    image = resize_image(read_image(PORTRAIT), scale)
    blurred = facetrain.blur(image, FACE.scale_and_translate((scale, scale)))
    x1, y1, x2, y2 = (PORTRAIT_FACE[0] * scale).astype(int)
    before, after = (
        np.linalg.svd(array[y1:y2, x1:x2, 1].astype(float), compute_uv=False) for array in (image, blurred)
    )
    assert after[4] < 0.1 * before[4]  # the region has a rank of about four
    rows, columns = np.nonzero((blurred != image).any(axis=2))
    changed = np.array([columns.min(), rows.min(), columns.max(), rows.max()])
    np.testing.assert_allclose(changed, np.array([114.5, 42.5, 410.5, 402.5]) * scale, atol=2)


def test_every_output_of_an_image(command):
    write_image(Path("two.png"), np.hstack([read_image(PORTRAIT)] * 2))
    assert (
        "weights/kestrel"
        in command("detect", "two.png", "--draw", "--crop", "--align", "--blur", "--max_faces", "1").out
    )
    ((face,),) = (record["faces"] for record in read_records())
    assert [read_image(Path("output/detect", face[kind])).shape for kind in ("crop", "aligned")] == [
        (256, 256, 3),
        (112, 112, 3),
    ]
    assert len(load_detector()("output/detect/blurred/two.png")) == 0  # both, though array was asked for
    assert Path("output/detect/drawn/two.png").exists() and np.shape(face["landmarks"]) == (5, 2)


def test_blurring_covers_faces_under_the_threshold():
    copy_portrait("a.jpg")
    threshold = min(1.0, load_detector()("a.jpg").scores[0] + 0.05)
    summary = facetrain.detect_files(facetrain.load(threshold=threshold), "a.jpg", "out", blur=True)
    assert (summary.images, summary.faces) == (1, 0) and len(load_detector()("out/blurred/a.jpg")) == 0


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".webp"])
def test_a_blurred_copy_is_upright_and_holds_nothing_but_pixels(suffix, command):
    exif = Image.Exif()
    exif[0x0112], exif[0x010E] = 8, "at home"
    exif.get_ifd(0x8825)[1] = "N"
    Image.open(PORTRAIT).rotate(-90, expand=True).save(f"a{suffix}", exif=exif, xmp=b"<at home/>")
    with Path(f"a{suffix}").open("ab") as file:
        file.write(PORTRAIT.read_bytes())  # as a phone appends a preview
    command("detect", f"a{suffix}", "--blur")
    copy = Path(f"output/detect/blurred/a{suffix}")
    assert (
        Image.open(copy).size == (512, 600) and not Image.open(copy).getexif() and len(read_records()[0]["faces"]) == 1
    )
    assert b"at home" not in copy.read_bytes() and PORTRAIT.read_bytes()[2000:2100] not in copy.read_bytes()


def test_patterns_and_directories_get_unique_output_names(command):
    copy_portrait("a/x.jpg", "b/X.JPG", "b/deep/x.jpg", "c/x-2.jpg", "odd [1].jpg", "b/._X.JPG")
    Path("b/notes.txt").write_text("a note")
    printed = command(
        "detect", "a", "b", "c/*.jpg", "odd [1].jpg", "a/**/x.*", "none*.jpg", "--crop", "--blur", status=1
    )
    assert "none*.jpg" in printed.err and "1 .txt" in printed.out
    assert len({record["faces"][0]["crop"].lower() for record in read_records()[:-1]}) == len(read_records()) - 1 == 5
    assert len([path for path in Path("output/detect/blurred").rglob("*") if path.suffix.lower() == ".jpg"]) == 5


def test_no_input_is_overwritten_even_through_a_symlink(command, run_failing_command):
    copy_portrait("mine/a.jpg", "mine/blurred/a.jpg")
    Path("link.jpg").symlink_to(Path("mine/blurred/a.jpg").absolute())
    before = read_directory_contents(Path("mine"))
    for source in ("mine", "mine/blurred", "mine/*/a.jpg", "link.jpg"):
        assert "another --output" in run_failing_command("detect", source, "--blur", "--output", "mine")
    assert read_directory_contents(Path("mine")) == before
    for _ in range(2):  # the user's own `blurred` is an input; the crops of the first run are not
        command("detect", "mine", "--crop", "--output", "mine")
        assert len(read_records("mine")) == 2


def test_a_mistyped_path_leaves_the_earlier_results(command, run_failing_command):
    command("detect", PORTRAIT)
    before = Path("output/detect/detections.jsonl").read_text()
    assert "fotos" in run_failing_command("detect", "fotos")
    assert Path("output/detect/detections.jsonl").read_text() == before != ""


def test_invalid_crop_options_are_refused_before_anything_is_written(run_failing_command, monkeypatch):
    monkeypatch.setattr(type(load_detector()), "detect", lambda *_: FACE)  # a model without landmarks
    assert "no landmarks" in run_failing_command("detect", PORTRAIT, "--align")
    assert "margin" in run_failing_command("detect", PORTRAIT, "--crop", "--margin", "-1")
    assert not Path("output").exists()


def test_a_failed_write_leaves_no_part_of_a_file(command, monkeypatch):
    def fail_large_write(descriptor):
        if os.fstat(descriptor).st_size > 10_000:
            raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", fail_large_write)
    assert "No space left" in command("detect", PORTRAIT, "--blur", status=1).err
    assert list(Path("output/detect/blurred").iterdir()) == []


def test_a_hundred_megapixels_work_and_a_decompression_bomb_is_refused_under_a_memory_limit():
    image = np.zeros((8700, 11600, 3), np.uint8)
    image[8000:8600, 11000:11512] = read_image(PORTRAIT)
    write_image(Path("large.jpg"), image)
    header = bytearray(cv2.imencode(".png", np.zeros((1, 1), np.uint8))[1])
    header[16:24] = (30_000).to_bytes(4) * 2
    header[29:33] = zlib.crc32(header[12:29]).to_bytes(4)
    Path("bomb.png").write_bytes(header)
    arguments = ["prlimit", f"--data={3 << 30}", sys.executable, "-m", "facetrain", "detect"]
    process = subprocess.run([*arguments, "bomb.png", "large.jpg"], capture_output=True, text=True)
    assert (
        process.returncode == 1 and "bomb.png is over the limit" in process.stderr and "Traceback" not in process.stderr
    )
    assert len(read_records()[1]["faces"]) == 1 and read_records()[1]["faces"][0]["box"][0] > 11_100
