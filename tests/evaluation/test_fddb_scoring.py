import csv
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support.helpers import read_metrics

from facetrain.datasets.public.fddb import FDDB
from facetrain.evaluation.metrics.fddb_overlap import compute_pixel_iou, rasterize_ellipse

pytestmark = pytest.mark.usefixtures("skip_plots")


@pytest.fixture(scope="module")
def official_masks(golden):
    with (golden / "fddb" / "gt_mask_areas.tsv").open() as file:
        return list(csv.DictReader(file, delimiter="\t"))


@pytest.fixture(scope="module")
def full_fddb_root(golden, official_masks):
    """All of FDDB's labels, with blank images of the right sizes, which is all that the scorer reads of them."""
    root, blank_files = golden / "labels" / "fddb", {}
    for row in official_masks:
        size, path = (int(row["width"]), int(row["height"])), root / f"{row['image']}.jpg"
        if path.exists():  # there is a row for each face
            continue
        path.parent.mkdir(parents=True, exist_ok=True)
        if size in blank_files:
            path.hardlink_to(blank_files[size])
        else:
            Image.new("L", size).save(blank_files.setdefault(size, path))
    return root


@pytest.mark.parametrize(
    ("name", "rates"), [("faceboxes_rect", (0.918004, 0.699329)), ("mtcnn_rect", (0.921679, 0.689510))]
)
def test_golden_curves_of_rectangles(name, rates, golden, full_fddb_root, command):
    expected = golden / "fddb" / name
    command("eval", "-e", "fddb", "--predictions", expected / "dets.txt", "-d", full_fddb_root, "-f", "out")
    assert Path("out/DiscROC.txt").read_text().splitlines() == (expected / "DiscROC.txt").read_text().splitlines()
    np.testing.assert_allclose(np.loadtxt("out/ContROC.txt"), np.loadtxt(expected / "ContROC.txt"), rtol=0, atol=1e-4)
    assert (read_metrics("out")["dist_roc"], read_metrics("out")["cont_roc"]) == pytest.approx(rates, abs=1e-4)


def test_golden_curves_of_ellipses_differ_only_where_the_official_solver_is_suboptimal(golden, data, command):
    expected = golden / "fddb" / "cascade_fold01_ellipse"
    printed = command(
        "eval", "-e", "fddb", "--predictions", expected / "dets.txt", "-d", data / "mini/fddb", "-f", "out"
    ).out
    assert "PARTIAL FDDB: 290 of 2845" in printed
    lines = zip(
        *(Path(directory, "DiscROC.txt").read_text().splitlines() for directory in ("out", expected)), strict=True
    )
    assert [pair for pair in lines if pair[0] != pair[1]] == [("0.495146 2369 1", "0.493204 2370 1")]  # one more match
    iou_increase = (np.loadtxt("out/ContROC.txt") - np.loadtxt(expected / "ContROC.txt"))[:, 0]
    assert iou_increase.min() > -2e-6 and iou_increase.max() < 1.3e-3  # never below the official assignment
    assert np.flatnonzero(iou_increase > 1e-4).tolist() == [*range(760, 1523), 5698, 5699, 5700]


def test_every_mask_has_the_official_area(full_fddb_root, official_masks):
    ellipses = {sample.name: sample.attributes["ellipse"] for sample in FDDB(full_fddb_root).read_samples()}
    for row in official_masks:
        mask = rasterize_ellipse(ellipses[row["image"]][int(row["face"])], (int(row["width"]), int(row["height"])))
        assert mask.area == int(row["pixels_opencv_4.6"])


@pytest.mark.parametrize(
    "region", [[-50, -50, 10, 10, 1], [200, 200, 10, 10, 1], [40, 40, -30, -30, 1], [5, 5, 0, -99, -99, 1]]
)
def test_region_outside_the_image_has_zero_iou(region):
    assert compute_pixel_iou(np.array([[30.0, 20, 0, 30, 30]]), np.array([region], float), (100, 100)).tolist() == [[0]]


def test_missing_record_is_named(data, run_failing_command):
    Path("dets.txt").write_text("2002/08/11/big/img_591\n0\n")
    assert "2002/08/26/big/img_265" in run_failing_command(
        "eval", "-e", "fddb", "--predictions", "dets.txt", "-d", data / "mini/fddb"
    )
