import shutil
import sys
from contextlib import nullcontext
from pathlib import Path

import cv2
import numpy as np
import onnx
import pytest
import torch
from support.exports import assert_same_predictions, build_untrained_weights, read_portrait_batch
from support.helpers import PORTRAIT, PORTRAIT_FACE, REPO

import facetrain
from facetrain import FacetrainError
from facetrain.core.boxes import compute_iou
from facetrain.core.image_io import read_image
from facetrain.export.formats.onnx import export_onnx
from facetrain.export.graphs import serialize_with_spec, trace_module
from facetrain.export.parity import verify_candidates
from facetrain.inference.backend_detector import BackendDetector
from facetrain.inference.backends.sessions import OrtSession
from facetrain.loading import find_artifact, find_checkpoint, open_graph_backend
from facetrain.models.backend import TorchBackend
from facetrain.models.checkpoints import load_weights

# One model for each set of layers. Blocks that only repeat are omitted, as tracing time grows with the layer count.
FAMILIES = [
    "model=blazeface_fpn_ssh",
    "model=faceboxes_lite",
    "model=yunet_s",
    "model=pyramidbox",
    "model=kestrel model.class_count=3 model.backbone.depths=[1,0,0]",
    "model=retinanet model.head.depth=1 model.backbone.depths=[0,0,0]",
    "model=yolov2 model.backbone.depths=[1,0,0,0]",
]


@pytest.mark.parametrize("shape", [(333, 1280), (1280, 333)])
def test_checkpoint_and_onnx_agree_on_single_images_and_batches(shape, trained_run_directory, demo):
    scenes = sorted(demo.glob("WIDER_val/images/demo/*.jpg"))[:3]
    images = [np.tile(read_image(path), (5, 4, 1))[: shape[0], : shape[1]] for path in scenes]
    checkpoint, exported = (facetrain.load(trained_run_directory / name) for name in ("best.ckpt", "model.onnx"))
    batch = np.stack([np.pad(image, ((0, -shape[0] % 16), (0, -shape[1] % 16), (0, 0))) for image in images])
    assert_same_predictions(checkpoint.backend(batch), exported.backend(batch))
    np.testing.assert_allclose(exported.backend(batch).boxes[2], exported.backend(batch[2:]).boxes[0], atol=0.5)
    for actual, image in zip(exported(images), images, strict=True):
        expected = checkpoint(image)
        assert len(expected) == len(actual) > 0
        indices = compute_iou(expected.boxes, actual.boxes).argmax(axis=1)  # copies of a face may tie in score
        assert_same_predictions(expected, actual[indices])


def test_the_file_keeps_its_contract_and_no_path_of_this_machine(trained_run_directory):
    content = (trained_run_directory / "model.onnx").read_bytes()
    model = onnx.load_model_from_string(content)
    onnx.checker.check_model(model)
    shapes = {
        value.name: [axis.dim_param or axis.dim_value for axis in value.type.tensor_type.shape.dim]
        for value in (*model.graph.input, *model.graph.output)
    }
    assert shapes == {
        "images": ["batch", "height", "width", 3],
        "boxes": ["batch", "priors", 4],
        "scores": ["batch", "priors"],
    }
    assert [opset.version for opset in model.opset_import] == [18]
    assert not any(text.encode() in content for text in (str(REPO), "site-packages", str(trained_run_directory.parent)))


@pytest.mark.parametrize("overrides", FAMILIES)
def test_every_family_exports_with_landmarks(overrides):
    weights, images = build_untrained_weights(*overrides.split()), read_portrait_batch()
    backend = open_graph_backend(serialize_with_spec(*export_onnx(weights)), overrides)
    actual = backend(images)
    assert actual.landmarks.shape == (*actual.scores.shape, 5, 2)
    assert_same_predictions(actual, TorchBackend(weights.network, weights.spec, "cpu")(images))
    if weights.spec.class_names:
        detector = BackendDetector(backend, 0.001)
        assert detector.class_names == ("class_0", "class_1", "class_2")
        assert set(detector(images[0]).class_ids) & {1, 2}
        assert (backend.specialize(0.5)(images).scores > 0).sum() == 0 < (actual.scores > 0).sum()


def test_a_library_backbone_that_runs_twice_is_exported_with_fused_normalization_and_one_copy_of_each_kernel():
    weights = build_untrained_weights("model=kestrel_lite", "backbone=timm", "model.backbone.name=resnet10t")
    model, _ = export_onnx(weights)  # it verifies the outputs
    assert "BatchNormalization" not in {node.op_type for node in model.graph.node}
    assert model.ByteSize() < 1.1 * 4 * weights.network.parameter_count


def test_a_reused_trace_takes_the_new_weights_and_a_changed_attribute_is_traced_again(monkeypatch):
    calls, export = [], torch.onnx.export
    monkeypatch.setattr("torch.onnx.export", lambda *args, **kwargs: calls.append(1) or export(*args, **kwargs))
    inputs = torch.linspace(-1, 1, 18).view(1, 2, 3, 3)
    for seed, slope, expected_call_count in ((0, 0.1, 1), (1, 0.1, 1), (1, 0.3, 2)):
        torch.manual_seed(seed)
        module = torch.nn.Sequential(torch.nn.Conv2d(2, 3, 1), torch.nn.BatchNorm2d(3), torch.nn.LeakyReLU(slope))
        module(inputs)  # updates the running statistics
        (actual,) = OrtSession(trace_module(module, {"x": inputs}, ["y"]).SerializeToString(), "graph")(inputs.numpy())
        np.testing.assert_allclose(actual, module(inputs).detach(), atol=1e-5)
        assert len(calls) == expected_call_count


def test_an_export_that_differs_is_refused(trained_run_directory):
    weights = load_weights(trained_run_directory / "best.ckpt")
    with torch.no_grad():
        weights.network.head.levels[0]["boxes"].bias += 0.5
    with pytest.raises(FacetrainError, match="boxes differ"):
        verify_candidates(find_artifact(trained_run_directory / "model.onnx").open_backend(), weights)


@pytest.mark.parametrize("dropped_count", [1, 3])
def test_verification_allows_two_swapped_proposals_but_not_three(dropped_count):
    weights = load_weights(find_checkpoint("kestrel"))
    weights.network.proposal_selector.score_threshold = 0.01
    backend = TorchBackend(weights.network, weights.spec, "cpu")

    def exported(images):
        candidates = backend(images)
        candidates.scores[0, np.argsort(-candidates.scores[0])[:dropped_count]] = 0
        return candidates

    exported.spec = weights.spec
    with pytest.raises(FacetrainError, match="scores differ") if dropped_count > 2 else nullcontext():
        verify_candidates(exported, weights)


def test_a_fixed_size_file_takes_any_image(data, command, run_failing_command):
    released = data / "peers/yunet/yunet_s.pth"
    assert "multiples of 32" in run_failing_command(
        "export", "-w", released, "--size", "100x100", "--output", "fixed.onnx"
    )
    command("export", "-w", released, "--size", "160x256", "--output", "fixed.onnx")
    assert compute_iou(facetrain.load("fixed.onnx")(PORTRAIT).boxes, PORTRAIT_FACE).tolist() == [
        [pytest.approx(1, abs=0.3)]
    ]


def test_opencv_loads_its_profile_at_any_size(data, command):
    released = data / "peers/yunet/yunet_n.pth"
    command("export", "-w", released, "--opencv", "--output", "cv.onnx")
    assert not {"Shape", "Gather"} & {node.op_type for node in onnx.load("cv.onnx").graph.node}
    for size in ((256, 300), (333, 217)):
        image = cv2.resize(read_image(PORTRAIT), size)
        expected = facetrain.load(released, size="native")(image)
        _, (row,) = cv2.FaceDetectorYN.create("cv.onnx", "", size, 0.7).detect(image[..., ::-1].copy())
        np.testing.assert_allclose([[*row[:2], *(row[:2] + row[2:4])]], expected.boxes, atol=0.5)
        np.testing.assert_allclose(row[4:14], expected.landmarks.ravel(), atol=0.5)
        assert row[14] ** 2 == pytest.approx(expected.scores[0], abs=1e-3)
        assert_same_predictions(facetrain.load("cv.onnx", size="native")(image), expected)


def test_export_refuses_what_opencv_cannot_decode_and_preserves_other_files(trained_run_directory, run_failing_command):
    assert "one point per cell" in run_failing_command(
        "export", "-w", trained_run_directory, "--opencv", "--output", "cv.onnx"
    )
    assert ".onnx" in run_failing_command(
        "export", "-w", trained_run_directory, "--output", trained_run_directory / "best.ckpt"
    )
    assert not Path("cv.onnx").exists()


def test_nms_and_a_threshold_are_exported_from_python(trained_run_directory, demo):
    path = facetrain.export_model(shutil.copy(trained_run_directory / "best.ckpt", "a.ckpt"), nms=True, threshold=0.3)
    assert (
        path == Path("a_nms.onnx")
        and {entry.key: entry.value for entry in onnx.load(path).metadata_props}["threshold"] == "0.3"
    )
    assert [output.name for output in onnx.load(path).graph.output] == ["detections"]
    image = demo / "WIDER_val/images/demo/val_001.jpg"
    expected = facetrain.load(trained_run_directory / "model.onnx", threshold=0.3, size="native")(image)
    assert len(expected) > 0
    assert_same_predictions(facetrain.load(path, size="native")(image), expected)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--nms --format ncnn", "--nms cannot be combined with --format ncnn"),
        ("--nms --opencv", "--opencv cannot be combined with --nms"),
        ("--int8 --format ncnn", "--int8 cannot be combined"),
        ("--threshold 50", "threshold must be in (0, 1], got 50.0"),
        ("--threshold nan", "got nan"),
        ("--format litert --output a.onnx", "does not end in .tflite"),
        ("--format litert --output mine.tflite", "not an export of facetrain"),
        ("--format ncnn --output a.param", "must be a directory"),
        ("--format ncnn --size 100", "multiples of 32, got 100x100"),
    ],
)
def test_invalid_options_are_named_and_nothing_is_written(arguments, message, run_failing_command):
    Path("mine.tflite").write_bytes(b"\0\0\0\0TFL3")
    assert message in run_failing_command("export", *arguments.split())
    assert list(Path().iterdir()) == [Path("mine.tflite")]


def test_a_missing_extra_is_named(monkeypatch, run_failing_command):
    monkeypatch.setitem(sys.modules, "ai_edge_litert", None)
    assert "pip install ai_edge_litert" in run_failing_command("export", "--format", "litert")
