"""The page in `examples/browser`, in headless Chromium, against the Python result."""

import json
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support.exports import KESTREL_PATH, assert_same_predictions, build_kestrel_nms_graph
from support.helpers import PORTRAIT, PORTRAIT_FACE, REPO

import facetrain
from facetrain.core.boxes import compute_iou

EXAMPLE_DIRECTORY = REPO / "examples" / "browser"
CHROMIUM = shutil.which("chromium")


def convert_to_detections(result):
    columns = ([face[key] for face in result["faces"]] for key in ("box", "score", "landmarks"))
    return facetrain.Detections(*map(np.array, columns))


@pytest.mark.skipif(
    not (CHROMIUM and (EXAMPLE_DIRECTORY / "node_modules").is_dir()),
    reason="needs chromium, and `npm install` in examples/browser",
)
def test_the_page_matches_python_on_photos_and_the_camera_and_uploads_nothing(mirror):
    served_directory, url = (
        mirror.directory,
        f"http://127.0.0.1:{mirror.server_port}/",
    )
    for name in ("index.html", "page.js", "detector.js", "node_modules"):
        (served_directory / name).symlink_to(EXAMPLE_DIRECTORY / name)
    (served_directory / "model.onnx").write_bytes(build_kestrel_nms_graph())
    portrait = Image.open(PORTRAIT)
    Image.fromarray(np.tile(portrait.resize((125, 147)), (2, 3, 1))).save("group.png")
    portrait.resize((1536, 1800)).save("large.jpg")
    Image.new("RGB", (40, 1)).save("blank.png")
    Path("text.png").write_text("not an image")
    portrait.crop((0, 0, 640, 480)).save("camera.mjpeg", "JPEG")

    driver = ["node", REPO / "tests/support/drive_browser_example.mjs", url, CHROMIUM, Path("camera.mjpeg").resolve()]
    images = ["group.png", "large.jpg", "blank.png", "text.png"]
    process = subprocess.run([*driver, *images], capture_output=True, text=True, timeout=300)
    assert process.returncode == 0, process.stderr
    report = json.loads(process.stdout)

    group, large, blank, text = report["photos"]
    expected = facetrain.load(KESTREL_PATH, size="native")("group.png")
    assert len(expected) == 6
    assert_same_predictions(convert_to_detections(group), expected)
    assert compute_iou(convert_to_detections(large).boxes, 3 * PORTRAIT_FACE).item() > 0.6
    assert blank["faces"] == [] and text["status"].startswith("Error")
    assert compute_iou(convert_to_detections(report["camera"]).boxes, PORTRAIT_FACE).item() > 0.6
    assert {(method, address[: len(url)]) for method, address in report["requests"]} == {("GET", url)}
