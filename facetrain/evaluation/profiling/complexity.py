"""Counting the weights and multiply-accumulates of any ONNX graph."""

import math

import numpy as np
import onnx

from facetrain.inference.backends.sessions import OrtSession
from facetrain.inference.backends.third_party import make_input_size_dynamic

# The axes of a weight that each output sums over. An int8 export has its 1x1 predictors as `MatMul`.
KERNEL_AXES = {"Conv": slice(1, None), "MatMul": slice(0, 1)}


def count_weights(graph: bytes) -> int:
    """Count the convolutions' values. Batch normalization is fused into them, so a paper's count is higher."""
    model_graph = onnx.load_model_from_string(graph).graph
    input_names = {name for node in model_graph.node if node.op_type == "Conv" for name in node.input}
    return sum(math.prod(tensor.dims) for name, tensor in _get_initializers(model_graph).items() if name in input_names)


def count_macs(graph: bytes, height: int, width: int) -> int:
    """Count the convolutions' multiply-accumulates on one black image, from the shapes of an actual run."""
    model = onnx.load_model_from_string(graph)
    if (port := model.graph.input[0].type.tensor_type).elem_type == onnx.TensorProto.UINT8:
        _, rows, columns, _ = (axis.dim_value for axis in port.shape.dim)  # 0 unless the file has one size
        images = np.zeros((1, rows or height, columns or width, 3), np.uint8)
    else:
        model, images = make_input_size_dynamic(model), np.zeros((1, 3, height, width), np.float32)
    kernels = _get_initializers(model.graph)
    convolutions = [node for node in model.graph.node if node.op_type in KERNEL_AXES and node.input[1] in kernels]
    del model.graph.output[:]
    model.graph.output.extend(onnx.ValueInfoProto(name=node.output[0]) for node in convolutions)
    feature_maps = OrtSession(model.SerializeToString(), "the graph", device="cpu")(images)
    kernel_sizes = (math.prod(kernels[node.input[1]].dims[KERNEL_AXES[node.op_type]]) for node in convolutions)
    return sum(output.size * size for output, size in zip(feature_maps, kernel_sizes, strict=True))


def _get_initializers(graph: onnx.GraphProto) -> dict[str, onnx.TensorProto]:
    """Return the initializers by name, and also by the name of their dequantized or float32 form."""
    tensors = {tensor.name: tensor for tensor in graph.initializer}
    tensors |= {node.output[0]: node.attribute[0].t for node in graph.node if node.op_type == "Constant"}
    casts = (node for node in graph.node if node.op_type in ("DequantizeLinear", "Cast"))
    return tensors | {node.output[0]: tensors[node.input[0]] for node in casts if node.input[0] in tensors}
