"""Static int8 quantization of a graph's trunk. Predictors and decoding stay in float, so rounding cannot move boxes."""

import logging
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
import onnx
from onnxscript import ir

from facetrain.core.errors import FacetrainError
from facetrain.core.image_io import read_image
from facetrain.core.image_ops import resize_image
from facetrain.core.sample import Sample
from facetrain.export.int8_rewrites import rewrite_for_channels_last
from facetrain.inference.backends.openvino_graph import PIXEL_CAST_PREFIX
from facetrain.inference.backends.sessions import import_onnxruntime
from facetrain.storage.model_spec import ModelSpec

CALIBRATION_IMAGE_COUNT, CALIBRATION_SIZE = 96, 1024
INT8_OPERATORS = ("Conv", "Relu", "Add", "Resize", "Pad", "MaxPool", "AveragePool", "Concat")
# Operators that may lie between two convolutions of one trunk.
LAYOUT_OPERATORS = ("Reshape", "Transpose")
FLOAT_OPERATORS = ("LeakyRelu", "HardSwish", "HardSigmoid", "Sigmoid", "Clip", "Mul", "Neg")
TRUNK_OPERATORS = (*INT8_OPERATORS, *LAYOUT_OPERATORS, *FLOAT_OPERATORS)


def load_calibration_batches(samples: Sequence[Sample], spec: ModelSpec) -> Iterator[np.ndarray]:
    """Yield batches of one image, from evenly spaced samples."""
    is_empty = True
    for sample in samples[:: len(samples) // CALIBRATION_IMAGE_COUNT + 1]:
        try:
            image = read_image(sample.path)
        except FacetrainError:
            continue
        height, width = spec.input_size or (CALIBRATION_SIZE, CALIBRATION_SIZE)
        image = resize_image(image, min(1, height / image.shape[0], width / image.shape[1]))
        yield spec.pad_input(image)[None]
        is_empty = False
    if is_empty:
        raise FacetrainError("no training image can be read to calibrate on; check the dataset directory")


def quantize_model(model: onnx.ModelProto, batches: Iterable[np.ndarray]) -> onnx.ModelProto:
    """Quantize to ONNX's QDQ form.

    ONNX Runtime fuses a node into an integer kernel only if its inputs and its output are all quantized, so the
    operators between the convolutions are quantized too.
    """
    import_onnxruntime()
    from onnxruntime import quantization

    feeds = [{"images": images} for images in batches]

    class Reader(quantization.CalibrationDataReader):
        def get_next(self) -> dict[str, np.ndarray] | None:
            return feeds.pop() if feeds else None

    model = _read_shapes_after_relu(model)
    logging.disable(logging.WARNING)  # the quantizer's warnings go to the root logger
    try:
        with tempfile.TemporaryDirectory() as directory:
            quantization.quantize_static(
                model,
                path := Path(directory, "int8.onnx"),
                Reader(),
                op_types_to_quantize=list(INT8_OPERATORS),
                nodes_to_quantize=_find_trunk_nodes(model.graph),
                per_channel=True,
                reduce_range=True,  # with all eight bits of a weight, sums overflow on processors without VNNI
                activation_type=quantization.QuantType.QUInt8,
                extra_options={"CalibMovingAverage": True, "CalibMovingAverageConstant": 0.05},
            )
            quantized = onnx.load(path)
    finally:
        logging.disable(logging.NOTSET)
    _keep_pixels_in_uint8(quantized.graph)
    quantized = rewrite_for_channels_last(quantized)
    del quantized.graph.value_info[:]
    quantized.producer_name, quantized.producer_version = model.producer_name, model.producer_version
    return quantized


def _read_shapes_after_relu(model: onnx.ModelProto) -> onnx.ModelProto:
    """The quantizer merges a ReLU into the node before it only if nothing else reads that node's output."""
    editable = ir.from_proto(model)
    relu_outputs = {node.inputs[0]: node.outputs[0] for node in editable.graph if node.op_type == "Relu"}
    for node in editable.graph:
        if node.op_type == "Shape" and node.inputs[0] in relu_outputs:
            node.replace_input_with(0, relu_outputs[node.inputs[0]])
    editable.graph.sort()
    return ir.to_proto(editable)


def _keep_pixels_in_uint8(graph: onnx.GraphProto) -> None:
    """Avoid the conversion to float and back of pixels that reach a convolution unnormalized.

    Their cast becomes a `DequantizeLinear` that is the inverse of the `QuantizeLinear` after it, a pair which ONNX
    Runtime removes. Its scale is just under 1, as OpenVINO runs the convolution in float if it is exactly 1.
    """
    producers = {node.output[0]: node for node in graph.node}
    tensors = {tensor.name: tensor for tensor in graph.initializer}

    def skip_layout_nodes(name: str) -> str:
        while name in producers and producers[name].op_type in LAYOUT_OPERATORS:
            name = producers[name].input[0]
        return name

    casts: list[onnx.NodeProto] = []
    for node in [node for node in graph.node if node.op_type == "QuantizeLinear"]:
        cast = producers.get(skip_layout_nodes(node.input[0]))
        if cast and cast.op_type == "Cast" and skip_layout_nodes(cast.input[0]) == graph.input[0].name:
            tensors[node.input[1]].CopyFrom(onnx.numpy_helper.from_array(np.array(0.9999, np.float32), node.input[1]))
            inverse = onnx.helper.make_node("DequantizeLinear", node.input, [f"{node.input[0]}_float"])
            inverse.name = f"{PIXEL_CAST_PREFIX}{len(casts)}"
            node.input[0] = inverse.output[0]
            graph.node.insert(list(graph.node).index(node), inverse)
            casts.append(cast)
    for cast in casts:
        cast.op_type = "Identity"
        del cast.attribute[:]


def _find_trunk_nodes(graph: onnx.GraphProto) -> list[str]:
    """The names of the nodes from each stage's first convolution up to, and without, its predictors."""
    after_convolution: set[str] = set()
    for node in graph.node:
        if node.op_type == "Conv" or (node.op_type in TRUNK_OPERATORS and node.input[0] in after_convolution):
            after_convolution.update(node.output)
    before_convolution, names = set[str](), []
    for node in reversed(graph.node):
        in_trunk = node.output[0] in after_convolution and node.output[0] in before_convolution
        if in_trunk:
            names.append(node.name)
        if in_trunk or node.op_type == "Conv":
            before_convolution.update(node.input)
    return names
