"""The model that comes with the package, on each runtime, under default settings."""

import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import onnx
import pytest
import torch
from PIL import Image
from support.helpers import PORTRAIT, PORTRAIT_FACE, read_directory_contents, read_metrics

import facetrain
from facetrain.core.boxes import compute_box_centers, compute_iou
from facetrain.core.image_io import read_image
from facetrain.core.image_ops import resize_image
from facetrain.core.sample import Sample
from facetrain.export.quantization import load_calibration_batches, quantize_model
from facetrain.export.runtime_trials import RuntimeTrial, select_accurate_runtimes
from facetrain.inference.backend_detector import BackendDetector
from facetrain.models.checkpoints import load_weights, read_checkpoint
from facetrain.storage import model_zoo

MODEL_DIRECTORY = model_zoo.DIRECTORY / "kestrel"


@pytest.fixture(scope="module", params=["onnxruntime", "openvino"])
def detector(request):
    return facetrain.load(runtime=request.param)


def is_expected_face(faces, expected=PORTRAIT_FACE):
    return len(faces) == 1 and compute_iou(faces.boxes, expected)[0, 0] >= 0.5


@pytest.mark.parametrize("scale", [0.15, 0.25, 0.35, 0.5, 0.7, 1, 1.5, 2, 3, 4, 5, 6.5, 8])
def test_portrait_has_one_face_at_any_scale(scale, detector):
    assert is_expected_face(detector(resize_image(read_image(PORTRAIT), scale)), PORTRAIT_FACE * scale)


@pytest.mark.parametrize("height", [60, 250, 480, 640, 900, 2000, 7000])  # the last is 40 megapixels
def test_face_that_fills_the_image_is_detected(height, detector):
    scale = height / 250
    close_up = resize_image(read_image(PORTRAIT)[98:348, 160:365], scale)
    assert is_expected_face(detector(close_up), (PORTRAIT_FACE - (160, 98, 160, 98)) * scale)


def test_small_faces_of_a_4k_crowd_are_detected_once(detector):
    faces = detector(np.tile(cv2.resize(read_image(PORTRAIT), (64, 72), interpolation=cv2.INTER_AREA), (30, 60, 1)))
    assert len(faces) == len(np.unique(compute_box_centers(faces.boxes) // (64, 72), axis=0)) >= 0.95 * 1800


def test_roi_crops_are_exact_at_pixel_indices_beyond_float32_precision(detector):
    portrait, image = read_image(PORTRAIT)[:, :512], np.zeros((5120, 2048, 3), np.uint8)
    # Row 2,731 has the byte index 2**24. Both faces lie between rows 2,048 and 4,096, so their coordinates round alike
    # in float32, and far enough from the edges that the first stage has the same input.
    for top in (2048, 3584):
        image[top : top + len(portrait), 768:1280] = portrait
    faces = facetrain.load(runtime=detector.backend.runtime, size="native")(image)
    first, last = faces.landmarks[np.argsort(faces.boxes[:, 1])]
    np.testing.assert_allclose(last - first, [[0, 1536]] * 5, atol=0.01)


def test_result_is_independent_of_earlier_input_sizes(detector):
    expected = detector(PORTRAIT)
    assert is_expected_face(expected)
    for shape in [(1, 1), (17, 900), (641, 481), (1100, 1650), (1, 1)]:
        assert detector(np.zeros((*shape, 3), np.uint8)).landmarks.shape == (0, 5, 2)
    for _ in range(25):  # enough calls for OpenVINO to compile a static-shape model
        np.testing.assert_allclose(detector(PORTRAIT).boxes, expected.boxes, atol=0.5)


def test_every_input_type_and_color_mode_gives_the_same_face(detector):
    image = Image.open(PORTRAIT)
    for mode, name in (("L", "a.png"), ("RGBA", "b.png"), ("CMYK", "c.jpg"), ("RGB", "d.webp"), ("P", "e.png")):
        image.convert(mode).save(name)
    cv2.imwrite("f.png", cv2.imread(str(PORTRAIT)).astype(np.uint16) * 257)
    inputs = [
        *map(str, Path().iterdir()),
        *map(Image.open, Path().iterdir()),
        np.asarray(image),
        np.asarray(image)[..., 1],
    ]
    for faces in detector(inputs):
        assert compute_iou(faces.boxes, detector(PORTRAIT).boxes).item() > 0.8
    with pytest.raises(facetrain.FacetrainError, match="uint8"):
        detector(np.asarray(image) / 255)


@pytest.mark.parametrize("part", [np.s_[130:], np.s_[:310], np.s_[:, 195:], np.s_[:, :335]])
def test_a_face_cut_by_a_border_is_clipped_and_can_be_cropped(part, detector):
    image = read_image(PORTRAIT)[part]
    faces = detector(image)
    assert len(faces) == 1 and faces.boxes.min() >= 0 and (faces.boxes[0, 2:] <= image.shape[1::-1]).all()
    assert facetrain.crop(image, faces)[0].std() > 20 < facetrain.align(image, faces)[0].std()


@pytest.mark.parametrize(("size", "mode"), [(None, "symmetric"), ((256, 320), "constant")])
def test_kestrel_is_padded_with_its_reflection_but_to_a_fixed_size_with_black(size, mode):
    kestrel, batches = facetrain.load().backend, []

    class RecordingBackend:
        spec, threads = replace(kestrel.spec, input_size=size), 1

        def __call__(self, images):
            batches.append(images)
            return kestrel(images)

    image = read_image(PORTRAIT)[100:330, 100:420]
    BackendDetector(RecordingBackend())(image)
    np.testing.assert_array_equal(batches[0][0], np.pad(image, [(0, 26), (0, 0), (0, 0)], mode))


@pytest.mark.parametrize("degrees", [-90, 90])
def test_a_sideways_portrait_has_one_face(degrees, detector):
    image = Image.open(PORTRAIT)
    (x1, y1, x2, y2), (width, height) = PORTRAIT_FACE[0], image.size
    expected = [y1, width - x2, y2, width - x1] if degrees > 0 else [height - y2, x1, height - y1, x2]
    assert is_expected_face(detector(image.rotate(degrees, expand=True)), np.array([expected]))


@pytest.mark.parametrize("degrees", [-25, 25])
def test_the_landmarks_follow_a_tilted_head(degrees, detector):
    left, right = detector(Image.open(PORTRAIT).rotate(degrees)).landmarks[0, :2]
    assert np.degrees(np.arctan2(left[1] - right[1], right[0] - left[0])) == pytest.approx(degrees, abs=8)


def test_auto_size_equals_native_size_on_a_vga_frame(detector):
    frame = cv2.resize(read_image(PORTRAIT), (640, 480))
    native = facetrain.load(runtime=detector.backend.runtime, size="native")
    assert len(native(frame)) == 1
    np.testing.assert_allclose(detector(frame).boxes, native(frame).boxes, atol=0.01)


def test_concurrent_calls_equal_sequential_calls(detector):
    images = [resize_image(read_image(PORTRAIT), scale)[shift:] for scale in (0.3, 0.5) for shift in (0, 9)] * 12
    with ThreadPoolExecutor(4) as pool:
        for faces, image in zip(list(pool.map(detector, images)), images, strict=True):
            assert len(faces) == 1
            np.testing.assert_allclose(faces.boxes, detector(image).boxes, atol=0.5)


def test_each_file_has_its_ap_on_real_photos(mini, command):
    def evaluate(weights, runtime):
        command("eval", "-w", weights, "-d", mini, "--runtime", runtime)
        return np.array([read_metrics("output/pred")[name] for name in ("easy", "medium", "hard")])

    expected = evaluate("kestrel", "torch")
    assert (expected > (0.8, 0.8, 0.72)).all()
    assert np.abs(evaluate("kestrel/model.onnx", "onnxruntime") - expected).max() < 0.002
    for runtime in ("onnxruntime", "openvino"):
        assert (expected - evaluate("kestrel", runtime)).max() < 0.015
        assert read_metrics("output/pred")["protocol"]["weights"].endswith("model_int8.onnx")


def test_a_runtime_that_loses_ap_is_not_recorded():
    def build_trials(*aps):
        kinds = [("float", "onnxruntime", 4), ("int8", "onnxruntime", 5), ("int8", "openvino", 2)]
        return [RuntimeTrial(*kind, {"easy": 0.9, "hard": ap}) for kind, ap in zip(kinds, aps, strict=True)]

    assert select_accurate_runtimes(build_trials(0.8, 0.795, 0.795)) == ["openvino", "onnxruntime"]
    assert select_accurate_runtimes(build_trials(0.8, 0.795, 0.78)) == ["onnxruntime"]


def test_openvino_comes_first_only_if_it_is_clearly_faster():
    trials = [RuntimeTrial("int8", runtime, time, {}) for runtime, time in (("openvino", 4.5), ("onnxruntime", 5))]
    assert select_accurate_runtimes(trials) == ["onnxruntime", "openvino"]


@pytest.mark.parametrize("name", ["yunet/yunet_s_640_640.onnx", "scrfd/scrfd_500m_kps.onnx"])
def test_third_party_files_agree_on_both_runtimes(name, data):
    expected = facetrain.load(data / "peers" / name, runtime="onnxruntime")(PORTRAIT)
    actual = facetrain.load(data / "peers" / name, runtime="openvino")(PORTRAIT)
    assert compute_iou(actual.boxes, expected.boxes).item() > 0.9


def test_an_int8_export_is_scored_and_then_found_by_its_run(trained_run_directory, demo, command, run_failing_command):
    run = Path(shutil.copytree(trained_run_directory, "run"))
    assert "-d" in run_failing_command("export", "-w", run, "--int8")
    printed = command("export", "-w", run, "--int8", "-d", demo).out
    rows = [line.split("|") for line in printed.splitlines() if "demo_ap" in line]
    aps = {(row[1].strip(), row[2].strip()): float(row[4].split()[1]) for row in rows}
    assert aps["float", "onnxruntime"] == pytest.approx(read_metrics(run)["demo_ap"], abs=0.002)
    assert min(aps.values()) > aps["float", "onnxruntime"] - 0.05 and len(aps) == 3
    assert (run / "model_int8.onnx").stat().st_size < 0.6 * (run / "model.onnx").stat().st_size
    protocol = facetrain.load(run).protocol
    precision = "int8" if protocol["weights"] == "run/model_int8.onnx" else "float"
    assert aps[precision, protocol["runtime"]] >= aps["float", "onnxruntime"] - 0.0101


def test_int8_is_calibrated_with_the_padding_of_inference():
    spec, image = facetrain.load().spec, read_image(PORTRAIT)
    sample = Sample("portrait", PORTRAIT, np.zeros((0, 4)), np.zeros((0, 5, 2)), np.zeros(0, bool))
    (batch,) = load_calibration_batches([sample], replace(spec, stride=100))
    padding = [(0, -image.shape[0] % 100), (0, -image.shape[1] % 100), (0, 0)]
    assert batch[0].shape != image.shape and np.array_equal(batch[0], np.pad(image, padding, mode="symmetric"))


def test_int8_takes_raw_pixels_as_they_are_however_dark_the_calibration():
    dark = np.random.default_rng(0).integers(100, size=(1, 64, 64, 3), dtype=np.uint8)
    graph = quantize_model(onnx.load(MODEL_DIRECTORY / "model.onnx"), [dark]).graph
    first = next(node for node in graph.node if node.op_type == "QuantizeLinear" and "weight" not in node.input[0])
    (step,) = (onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer if tensor.name == first.input[1])
    assert (np.arange(256) / step).round().tolist() == list(range(256))


def test_an_export_of_the_bundled_model_stays_out_of_the_package(command, run_failing_command):
    before = read_directory_contents(MODEL_DIRECTORY)
    assert "model=yunet" in run_failing_command("export", "--opencv")
    command("export", "--size", "320x256")
    assert read_directory_contents(MODEL_DIRECTORY) == before and is_expected_face(
        facetrain.load("kestrel_320x256.onnx")(PORTRAIT)
    )


def test_no_tensor_of_the_teacher_is_bundled(data):
    teacher_tensors = load_weights(data / "peers/yunet/yunet_n.pth").network.parameters()
    bundled_tensors = read_checkpoint(MODEL_DIRECTORY / "best.ckpt")["state_dict"].values()
    pairs = [
        (a, b) for a in teacher_tensors for b in bundled_tensors if a.shape == b.shape and a.numel() > 1
    ]  # scalars agree by chance
    assert pairs and not any(torch.allclose(a, b.float(), atol=1e-2) for a, b in pairs)


def test_loading_imports_no_torch_and_opens_no_socket():
    script = (
        "import os, sys; forbidden = ('socket.connect', 'socket.getaddrinfo', 'os.fork')\n"
        "sys.addaudithook(lambda event, _: event in forbidden and os._exit(3))\n"
        f"import facetrain; print(len(facetrain.load()({str(PORTRAIT)!r})), 'torch' in sys.modules)"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert (result.stdout, result.stderr) == ("1 False\n", "")


def test_a_signal_is_still_handled_after_detectors_on_openvino_are_dropped():
    script = (
        "import gc, signal, facetrain, numpy as np\n"
        "both = [facetrain.load(runtime='openvino') for _ in range(2)]\n"
        "[detector(np.zeros((32, 32, 3), np.uint8)) for detector in both]\n"
        "while both: del both[0]; gc.collect()\n"
        "signal.signal(signal.SIGTERM, lambda *_: print('handled')); signal.raise_signal(signal.SIGTERM)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "handled\n"
