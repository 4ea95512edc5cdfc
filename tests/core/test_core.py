import cv2
import numpy as np
import pytest
from PIL import Image
from support.helpers import PORTRAIT, compute_reference_iou, create_random_boxes, create_random_detections

from facetrain import Detections, FacetrainError
from facetrain.core import file_io
from facetrain.core.boxes import compute_iou, find_best_matches
from facetrain.core.image_io import convert_to_rgb, read_image, read_image_size
from facetrain.core.image_ops import PADDING_MODES, pad_image, resize_image
from facetrain.core.nms import apply_box_voting, apply_nms, apply_weighted_nms, apply_weighted_nms_with_containment


@pytest.mark.parametrize("seed", range(5))
def test_overlaps_match_a_slow_reference(seed):
    rng = np.random.default_rng(seed)
    a, b = create_random_boxes(rng, 150), create_random_boxes(rng, 120)
    expected = np.array([[compute_reference_iou(p, q) for q in b] for p in a])
    np.testing.assert_allclose(compute_iou(a, b), expected, atol=1e-5)
    np.testing.assert_array_equal(find_best_matches(a, b)[0], expected.argmax(axis=1))


def compute_reference_clusters(faces, is_member):
    remaining, clusters = list(range(len(faces))), []
    while remaining:
        clusters.append(
            [i for i in remaining if i == remaining[0] or is_member(faces.boxes[remaining[0]], faces.boxes[i])]
        )
        remaining = [i for i in remaining if i not in clusters[-1]]
    return clusters


def assert_cluster_means(result, faces, clusters):
    np.testing.assert_array_equal(result.scores, [faces.scores[cluster[0]] for cluster in clusters])
    for name in ("boxes", "landmarks"):
        means = [np.average(getattr(faces, name)[c], axis=0, weights=faces.scores[c]) for c in clusters]
        np.testing.assert_allclose(getattr(result, name), means, atol=1e-3)


@pytest.mark.parametrize("seed", range(10))
def test_suppression_matches_a_slow_reference(seed):
    faces = create_random_detections(np.random.default_rng(seed), 80)
    clusters = compute_reference_clusters(faces, lambda a, b: compute_reference_iou(a, b) > 0.3)
    np.testing.assert_array_equal(apply_nms(faces, 0.3).boxes, faces.boxes[[cluster[0] for cluster in clusters]])
    assert_cluster_means(apply_weighted_nms(faces, 0.3), faces, clusters)
    *voted, last = compute_reference_clusters(faces, lambda a, b: compute_reference_iou(a, b, plus=1) >= 0.3)
    assert_cluster_means(
        apply_box_voting(faces, 0.3), faces, [*(cluster for cluster in voted if len(cluster) > 1), last]
    )


@pytest.mark.parametrize("suppress", [apply_nms, apply_weighted_nms, apply_box_voting])
def test_suppression_takes_no_boxes_and_boxes_without_area(suppress):
    assert suppress(Detections.empty(), 0.3).boxes.shape == (0, 4)
    point = Detections(np.full((1, 4), 5, np.float32), np.zeros(1, np.float32))
    np.testing.assert_array_equal(suppress(point, 0.3).boxes, point.boxes)


def test_mirroring_swaps_landmarks_and_is_its_own_inverse():
    faces = create_random_detections(np.random.default_rng(0), 4)
    mirrored = faces.flip_horizontally(200)
    np.testing.assert_allclose(mirrored.landmarks[:, 0, 0], 200 - faces.landmarks[:, 1, 0])
    np.testing.assert_allclose(mirrored.flip_horizontally(200).boxes, faces.boxes, atol=1e-4)
    np.testing.assert_allclose(mirrored.flip_horizontally(200).landmarks, faces.landmarks, atol=1e-4)


@pytest.mark.parametrize("width", [400, 401, 403])
def test_downscaling_does_not_alias(width):
    stripes = np.tile(np.array([0, 255], np.uint8), (401, 202))[:, :width, None].repeat(3, axis=2)
    assert np.abs(resize_image(stripes, 0.11)[:, :-1].astype(int) - 127).max() <= 2


@pytest.mark.parametrize("file_name", ["RGBA.png", "CMYK.jpg", "L.png", "RGB.webp", "16bit.png"])
def test_every_pixel_format_decodes_to_the_same_rgb(file_name, tmp_path):
    expected, path, mode = read_image(PORTRAIT), tmp_path / file_name, file_name.partition(".")[0]
    if mode in ("L", "16bit"):
        expected = np.asarray(Image.open(PORTRAIT).convert("L"))[..., None].repeat(3, axis=2)
    if mode == "16bit":
        cv2.imwrite(str(path), expected[..., 0].astype(np.uint16) * 257)
    else:
        Image.open(PORTRAIT).convert(mode).save(path, quality=98)
    for image in (path, Image.open(path)):
        assert np.abs(convert_to_rgb(image).astype(int) - expected).mean() < 3


@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_rotation_is_applied_everywhere(orientation, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.open(PORTRAIT).save(tmp_path / "rotated.jpg", exif=exif)
    image = read_image(tmp_path / "rotated.jpg")
    assert (
        image.shape[1::-1]
        == read_image_size(tmp_path / "rotated.jpg")
        == ((600, 512) if orientation > 4 else (512, 600))
    )
    assert np.abs(convert_to_rgb(Image.open(tmp_path / "rotated.jpg")).astype(int) - image).mean() < 1


@pytest.mark.parametrize(
    "image", [np.zeros((8, 8, 3)), np.zeros((3, 8, 8), np.uint8), np.zeros((0, 8, 3), np.uint8), 7]
)
def test_an_ambiguous_array_is_refused(image):
    with pytest.raises(FacetrainError, match="pass"):
        convert_to_rgb(image)


@pytest.mark.parametrize("read", [read_image, read_image_size])
@pytest.mark.parametrize("byte_count", [0, 1, 100, 20_000])
def test_a_truncated_image_is_named(read, byte_count, tmp_path):
    (tmp_path / "truncated.jpg").write_bytes(PORTRAIT.read_bytes()[:byte_count])
    with pytest.raises(FacetrainError, match=r"truncated\.jpg"):
        read(tmp_path / "truncated.jpg")


def test_input_past_the_limits_is_refused_unread(tmp_path):
    (tmp_path / "huge.ppm").write_bytes(b"P6 20000 20000 255\n")
    with pytest.raises(FacetrainError, match="limit of 179 megapixels"):
        read_image(tmp_path / "huge.ppm")
    with (tmp_path / "huge.txt").open("wb") as file:
        file.truncate(file_io.MAX_TEXT_BYTES + 1)
    with pytest.raises(FacetrainError, match="1024 MB"):
        file_io.read_text(tmp_path / "huge.txt")


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path):
    file_io.write_file(tmp_path / "kept", "old")
    with pytest.raises(KeyboardInterrupt), file_io.open_atomic(tmp_path / "kept") as file:
        file.write(b"half of the new")
        raise KeyboardInterrupt
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("kept", "old")]


def test_containment_drops_only_lower_scoring_boxes_inside_large_faces():
    boxes = [[20, 20, 60, 60], [0, 0, 200, 240], [100, 40, 190, 140], [300, 0, 380, 100], [310, 10, 340, 45]]
    faces = Detections(np.array(boxes, np.float32), np.array([0.9, 0.8, 0.7, 0.6, 0.5], np.float32))
    np.testing.assert_allclose(apply_weighted_nms_with_containment(faces, 0.4).scores, [0.9, 0.8, 0.6, 0.5])


@pytest.mark.parametrize("mode", PADDING_MODES)
@pytest.mark.parametrize("shape", [(1, 1), (3, 40), (33, 7), (32, 64)])
def test_padding_equals_the_numpy_mode_of_its_name(shape, mode):
    image = np.random.default_rng(0).integers(0, 256, (*shape, 3), np.uint8)
    expected = np.pad(image, [(0, -shape[0] % 32), (0, -shape[1] % 16), (0, 0)], mode)
    np.testing.assert_array_equal(pad_image(image, 32, 16, mode), expected)
