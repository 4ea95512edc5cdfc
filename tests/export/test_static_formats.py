"""ncnn and LiteRT exports, on their real runtimes."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image
from support.exports import assert_same_predictions, build_untrained_weights
from support.helpers import PORTRAIT, REPO

import facetrain
from facetrain.export.exporter import export_network
from facetrain.export.formats.litert.conversion import convert_graph
from facetrain.export.formats.litert.graph import serialize_model
from facetrain.export.options import ExportOptions
from facetrain.inference.backends.litert import create_stage_runner
from facetrain.inference.backends.sessions import OrtSession
from facetrain.loading import find_artifact

SIZE = (128, 192)


def create_group_image():
    return np.tile(Image.open(PORTRAIT).resize((64, 64)), (2, 3, 1))


def test_kestrel_detects_as_its_checkpoint_in_each_format(command, run_failing_command):
    expected = facetrain.load("kestrel", runtime="torch", size="native", threshold=0.4)(create_group_image())
    assert len(expected) == 6
    for format, name in (("ncnn", "kestrel_128x192_ncnn"), ("litert", "kestrel_128x192.tflite")):
        assert facetrain.export_model("kestrel", format=format, size=SIZE, threshold=0.4) == Path(name)
        detector = facetrain.load(name)
        assert (detector.protocol["runtime"], detector.threshold) == (format, 0.4)
        assert_same_predictions(detector(create_group_image()), expected)
        assert len(detector(PORTRAIT)) == 1 and len(detector(np.zeros((9, 9, 3), np.uint8))) == 0
        assert "runtime and the device at auto" in run_failing_command(
            "detect", PORTRAIT, "-w", name, "--device", "cuda"
        )

    command("benchmark", "kestrel_128x192_ncnn/dense.param", "kestrel_128x192.tflite", "--sizes", "64", "--rounds", "1")
    models = json.loads(Path("output/benchmark/benchmark.json").read_text())["models"]
    assert [model["protocol"]["runtime"] for model in models] == ["ncnn", "litert"]

    for path in (Path("kestrel_128x192.tflite"), Path("kestrel_128x192_ncnn/roi_head.bin")):
        path.write_bytes(path.read_bytes()[:50_000])
        with pytest.raises(facetrain.FacetrainError, match=path.name):
            facetrain.load(path.parts[0])


def test_int8_litert_is_scored_and_keeps_the_detections(trained_run_directory, demo, command):
    arguments = ["-w", trained_run_directory, "--format", "litert", "--size", "256", "--int8", "-d", demo]
    printed = command("export", *arguments, "--output", "model.tflite").out
    rows = [line.split("|") for line in printed.splitlines() if "demo_ap" in line]
    aps = {row[1].strip(): float(row[4].split()[1]) for row in rows}
    assert aps["int8"] > aps["float"] - 0.05 and aps["float"] > 0.5
    assert Path("model.tflite").stat().st_size < 0.6 * (trained_run_directory / "model.onnx").stat().st_size


def test_classes_and_landmarks_of_a_dense_model_are_exported():
    overrides = ["model.backbone.stem=8", "model.backbone.widths=[8,8,8]", "model.backbone.depths=[0,0,0]"]
    weights = build_untrained_weights("model=kestrel_lite", "model.second_pass=null", "model.class_count=3", *overrides)
    for format in ("litert", "ncnn"):  # each is verified against the network, column by column
        content = export_network(weights, ExportOptions(format, (64, 96))).content
    record = json.loads(content["ncnn.json"])
    assert record["outputs"] == {"dense": ["boxes", "scores", "landmarks", "class_logits"]}
    assert record["facetrain"]["class_names"] == ["class_0", "class_1", "class_2"]


@pytest.mark.parametrize(
    "body",
    [
        "y = Conv <pads = [1, 1, 1, 1], strides = [2, 2]> (x, dense_kernel)",
        "y = Conv <pads = [2, 2, 2, 2], dilations = [2, 2]> (x, dense_kernel)",
        "y = Conv <pads = [0, 1, 2, 1], group = 4> (x, depthwise_kernel)",
        "y = MaxPool <kernel_shape = [3, 3], pads = [1, 1, 1, 1], strides = [2, 2]> (x)",
        "y = MaxPool <kernel_shape = [3, 3], strides = [2, 2], ceil_mode = 1> (x)",
        "y = AveragePool <kernel_shape = [3, 3], pads = [1, 1, 1, 1], count_include_pad = 1> (x)",
        "a = Neg(x)  b = Concat <axis = 1> (x, a)  y = Relu(b)",
        "a, b = Split <axis = 1, num_outputs = 2> (x)  c = LeakyRelu <alpha = 0.1> (a)  y = Sub(c, b)",
        "a = Transpose <perm = [0, 3, 1, 2]> (x)  b = HardSwish(a)  y = ReduceMax <keepdims = 0> (b, axes)",
        "a = Add(x, x)  b = Relu(a)  y = Mul(a, b)",
    ],
)
def test_litert_operators_match_onnxruntime(body):
    header = '<ir_version: 10, opset_import: ["" : 18]> graph (float[1, 4, 8, 10] x) => (y) <int64[1] axes = {-1}>'
    model, rng = onnx.parser.parse_model(f"{header} {{ {body} }}"), np.random.default_rng(0)
    for name, shape in (("dense_kernel", (6, 4, 3, 3)), ("depthwise_kernel", (8, 1, 3, 3))):
        model.graph.initializer.append(onnx.numpy_helper.from_array(rng.standard_normal(shape, np.float32), name))
    model, x = onnx.shape_inference.infer_shapes(model), rng.standard_normal((1, 4, 8, 10), np.float32)
    run_stage = create_stage_runner(serialize_model({"graph": convert_graph(model)}, {}), 1)
    (expected,) = OrtSession(model.SerializeToString(), "graph", 1, "cpu")(x)
    np.testing.assert_allclose(run_stage("graph", {"x": x.transpose(0, 2, 3, 1).copy()})["y"], expected, atol=1e-4)


def test_an_operator_without_a_translation_is_named():
    model = onnx.parser.parse_model('<opset_import: ["" : 18]> graph (float[2] x) => (float[2] y) { y = Erf(x) }')
    with pytest.raises(facetrain.FacetrainError, match="Erf operator"):
        convert_graph(model)


def test_a_feature_based_second_stage_is_refused():
    weights = find_artifact(REPO / "tests/compatibility/fixtures/0.3.1/faster_rcnn", "torch").load_network()
    with pytest.raises(facetrain.FacetrainError, match="no form with static shapes"):
        export_network(weights, ExportOptions("ncnn"))
