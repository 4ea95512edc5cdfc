import zipfile

import numpy as np
import pytest
from support.helpers import write_wider

from facetrain import FacetrainError
from facetrain.datasets.base import split_hold_out
from facetrain.datasets.formats.registry import read_label_samples
from facetrain.datasets.formats.retinaface import RetinaFace, parse_labels
from facetrain.datasets.public.demo import Demo
from facetrain.datasets.public.fddb import FDDB
from facetrain.datasets.public.text_records import read_blocks
from facetrain.datasets.public.wider import WiderFace
from facetrain.datasets.validation import filter_valid_samples

FACE, INVALID, ZEROS = "10 12 20 24 0 0 0 0 0 0", "50 10 9 9 2 0 0 1 0 0", "0 0 0 0 0 0 0 0 0 0"
LABELS = f"e/a.jpg\n0\n{ZEROS}\ne/b.jpg\n0\ne/c.jpg\n2\n{FACE}\n{INVALID}\n"
POINTS = "15 20 0 25 20 1 -1 -1 -1 16 30 0 24 30 0"
TEXT_VARIANTS = {
    "clean": lambda text: text,
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "bom": lambda text: "\ufeff" + text,
    "tabs": lambda text: text.replace(" ", "\t"),
    "blank rows": lambda text: "\n" + text.replace("\n", " \n\n"),
    "no last newline": str.rstrip,
    "backslashes": lambda text: text.replace("/", "\\"),
}


def read_wider_labels(root, content):
    (root / "wider_face_split").mkdir(exist_ok=True)
    (root / "wider_face_split" / "wider_face_train_bbx_gt.txt").write_bytes(content)
    return WiderFace(root).read_samples("train", images=False)


def test_the_official_labels_have_the_published_counts(data, tmp_path):
    zipfile.ZipFile(data / "wider_face_split.zip").extractall(tmp_path)
    train, val = (WiderFace(tmp_path).read_samples(split, images=False) for split in ("train", "val"))
    assert (len(train), sum(len(sample.boxes) for sample in train)) == (12_880, 159_420)
    assert sum(sample.ignore.sum() for sample in train) == 2_399
    assert (len(val), sum(len(sample.boxes) for sample in val)) == (3_226, 39_708)


@pytest.mark.parametrize("variant", TEXT_VARIANTS)
def test_wider_labels_are_independent_of_the_text_variant(variant, tmp_path):
    a, b, c = read_wider_labels(tmp_path, TEXT_VARIANTS[variant](LABELS).encode())
    assert [a.name, b.name, c.name] == ["e/a.jpg", "e/b.jpg", "e/c.jpg"]
    assert a.boxes.shape == b.boxes.shape == (0, 4)
    assert c.boxes.tolist() == [[10, 12, 30, 36], [50, 10, 59, 19]]
    assert c.ignore.tolist() == [False, True]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (f"a.jpg\n2\n{FACE}\nb.jpg\n1\n{FACE}\n", r"txt:5: .*the count before them"),
        (f"a.jpg\n1\n{FACE}\n{FACE}\nb.jpg\n0\n", r"txt:4: "),
        (f"a.jpg\n2\n{FACE}\n", r"txt:1: 2 rows are announced and 1 follow"),
        (f"a.jpg\n2\n{FACE}\n1 2 3\n", r"txt:4: expected 10 numbers"),
        ("a.jpg\n1\n1,5 2 3 4\n", r"txt:3: expected 4 numbers"),
        ("a.jpg\n0\na.jpg\n0\n", "2 times"),
        ("../../a.jpg\n0\n", "outside the image directory"),
        ("", "lists no image"),
    ],
)
def test_invalid_labels_are_reported_by_line(content, message, tmp_path):
    with pytest.raises(FacetrainError, match=message):
        read_wider_labels(tmp_path, content.encode())


def test_utf16_is_rejected_with_the_expected_encoding(tmp_path):
    with pytest.raises(FacetrainError, match="UTF-8"):
        read_wider_labels(tmp_path, LABELS.encode("utf-16"))


@pytest.mark.parametrize("seed", range(5))
def test_blocks_round_trip(seed, tmp_path):
    rng = np.random.default_rng(seed)
    written = {f"é {i} (x).jpg": rng.normal(0, 100, (rng.integers(4), 5)) for i in range(30)}
    text = "".join(
        f"{name}\n{len(rows)}\n" + "".join(" ".join(map(repr, row)) + "\n" for row in rows.tolist())
        for name, rows in written.items()
    )
    (tmp_path / "blocks.txt").write_text(text, encoding="utf-8")
    np.testing.assert_equal(
        {block.name: block.parse_rows((5,)) for block in read_blocks(tmp_path / "blocks.txt")}, written
    )


def test_images_are_found_in_any_letter_case(tmp_path):
    root = write_wider(tmp_path / "set", train={"Event/Photo.jpg": [FACE]})
    actual = (root / "WIDER_train/images/Event/Photo.jpg").rename(root / "WIDER_train/images/Event/PHOTO.JPG")
    assert WiderFace(root).read_samples("train")[0].path.samefile(actual)


def test_invalid_boxes_are_removed_and_reported_by_line(tmp_path):
    rows = ["5 5 0 9", "5 5 -5 9", "5 5 1 1", "500 5 9 9", "nan 5 9 9", "90 5 20 20"]
    (sample,), problems = filter_valid_samples(
        WiderFace(write_wider(tmp_path / "set", train={"a.jpg": rows})).read_samples("train")
    )
    assert sample.boxes.tolist() == [[90, 5, 96, 25]]
    for line, problem, cause in zip(
        range(3, 8), problems, ["0 x 9", "-5 x 9", "1 x 1", "outside", "finite"], strict=True
    ):
        assert f"wider_face_train_bbx_gt.txt:{line}: " in problem and cause in problem


@pytest.mark.parametrize("variant", TEXT_VARIANTS)
@pytest.mark.parametrize(
    "text",
    [
        f"# e/a.jpg\n10 12 20 24 {POINTS} 0.9\n50 10 9 9\n# e/b.jpg\n",
        f"# e/a.jpg 96 64\n10 12 30 36 {POINTS}\n50 10 59 19\n# e/b.jpg 96 64\n",
    ],
    ids=["retinaface", "scrfd"],
)
def test_both_landmark_formats_give_the_same_faces(text, variant, tmp_path):
    (tmp_path / "label.txt").write_bytes(TEXT_VARIANTS[variant](text).encode())
    a, b = parse_labels(tmp_path / "label.txt", tmp_path)
    assert (a.name, a.boxes.tolist()) == ("e/a.jpg", [[10, 12, 30, 36], [50, 10, 59, 19]])
    np.testing.assert_equal(a.landmarks[0], [[15, 20], [25, 20], [np.nan, np.nan], [16, 30], [24, 30]])
    assert np.isnan(a.landmarks[1]).all() and b.landmarks.shape == (0, 5, 2)


@pytest.mark.parametrize("text", [f"e/c.jpg\n1\n{FACE}\ne/b.jpg\n0\n", "# e/c.jpg\n10 12 20 24\n# e/b.jpg\n"])
def test_label_file_is_read_for_images_in_another_directory(text, tmp_path):
    (tmp_path / "labels.txt").write_text(text)
    (sample,), (problem,) = read_label_samples(tmp_path / "labels.txt", [image_path := tmp_path / "images/c.jpg"])
    assert (sample.path, sample.boxes.tolist()) == (image_path, [[10, 12, 30, 36]]) and "e/b.jpg" in problem


def test_scrfd_ignore_flags_and_stated_sizes_are_applied(tmp_path):
    images = write_wider(tmp_path / "set", train={"a.jpg": [], "b.jpg": []}) / "WIDER_train" / "images"
    (tmp_path / "labelv2.txt").write_text("# a.jpg 96 64\n1 1 9 9 1\n1 1 9 9 0\n# b.jpg 64 96\n")
    (sample,), (problem,) = filter_valid_samples(parse_labels(tmp_path / "labelv2.txt", images))
    assert sample.ignore.tolist() == [True, False]
    assert "b.jpg is labelled as (64, 96)" in problem


def test_retinaface_labels_agree_with_wider(mini):
    train, val = RetinaFace(mini).read_splits()
    wider = {sample.name: sample for sample in WiderFace(mini).read_samples("train")}
    assert len(val) == 100 and all(sample.path.is_file() for sample in train)
    single = [sample for sample in train if len(sample.boxes) == 1 and np.isfinite(sample.landmarks).all()]
    assert len(single) > 20
    for sample in single:
        np.testing.assert_allclose(sample.boxes, wider[sample.name].boxes, atol=1)
        assert sample.boxes[0, 1] < sample.landmarks[0, 2, 1] < sample.boxes[0, 3]


def test_fddb_fold_one_has_the_published_counts(data):
    samples = FDDB(data / "mini" / "fddb").read_samples()
    assert (len(samples), sum(len(sample.boxes) for sample in samples)) == (290, 515)
    assert all(sample.path.is_file() for sample in samples)


def test_an_image_keeps_its_split_when_others_are_added(demo):
    samples = Demo(demo).read_samples("train")
    partial_names, all_names = (
        {sample.name for sample in split_hold_out(part)[1]} for part in (samples[:100], samples)
    )
    assert partial_names == all_names & {sample.name for sample in samples[:100]}
    assert 12 <= len(all_names) <= 36


def test_the_demo_does_not_overwrite_existing_files(tmp_path):
    (tmp_path / "mine.txt").write_text("mine")
    with pytest.raises(FacetrainError, match="contains other files"):
        Demo(tmp_path)
