"""Exported graphs have the form that ONNX Runtime is fastest on. OpenVINO gets its own form at load time."""

import onnx

PIXEL_CAST_PREFIX = "facetrain_pixel_cast_"  # names the `DequantizeLinear` nodes that stand for a cast of the input


def adapt_to_openvino(graph: bytes) -> bytes:
    model = onnx.load_model_from_string(graph)
    if model.producer_name != "facetrain":
        return graph
    _restore_pixel_casts(model.graph)
    _replace_flat_gather_elements(model.graph)
    _quantize_only_convolution_inputs(model.graph)
    return model.SerializeToString()


def _restore_pixel_casts(graph: onnx.GraphProto) -> None:
    """After a `DequantizeLinear` of the input, OpenVINO runs the first convolution in float."""
    for node in graph.node:
        if node.name.startswith(PIXEL_CAST_PREFIX):
            node.CopyFrom(onnx.helper.make_node("Cast", node.input[:1], node.output, to=onnx.TensorProto.FLOAT))


def _replace_flat_gather_elements(graph: onnx.GraphProto) -> None:
    """On a tensor of one axis `Gather` is equivalent, and only `Gather` has a vectorized kernel."""
    flat_shapes = {tensor.name for tensor in graph.initializer if tensor.dims == [1]}
    flattened = {node.output[0] for node in graph.node if node.op_type == "Reshape" and node.input[1] in flat_shapes}
    for node in graph.node:
        if node.op_type == "GatherElements" and node.input[0] in flattened:
            node.op_type = "Gather"


def _quantize_only_convolution_inputs(graph: onnx.GraphProto) -> None:
    """Remove each pair of `QuantizeLinear` and `DequantizeLinear` that feeds no int8 convolution.

    With dynamic shapes, OpenVINO 2026.5 computes wrong scores from a fully quantized trunk.
    """
    tensors = {tensor.name: tensor for tensor in graph.initializer}
    quantizers = {node.output[0]: node for node in graph.node if node.op_type == "QuantizeLinear"}
    dequantizers = {node.output[0]: node for node in graph.node if node.op_type == "DequantizeLinear"}
    int8_inputs = {node.input[0] for node in graph.node if node.op_type == "Conv" and node.input[1] in dequantizers}
    for name, dequantizer in dequantizers.items():
        if name not in int8_inputs and (quantizer := quantizers.get(dequantizer.input[0])):
            # A zero point of 0 clamps negative values, and has replaced any ReLU before it.
            operator = "Identity" if onnx.numpy_helper.to_array(tensors[quantizer.input[2]]).any() else "Relu"
            dequantizer.CopyFrom(onnx.helper.make_node(operator, quantizer.input[:1], [name]))
