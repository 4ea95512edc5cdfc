"""Translating a static-shape ONNX graph to LiteRT operators.

ONNX convolves NCHW tensors and LiteRT NHWC ones. So each value has a layout, the order in which its ONNX axes are
stored. An ONNX `Transpose` only changes the layout, and data is transposed where an operator requires another one.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from ai_edge_litert import schema_py_generated as schema
from onnxscript import ir

from facetrain.core.errors import FacetrainError
from facetrain.export.formats.litert.graph import Operator, Subgraph, Tensor

Layout = tuple[int, ...]
NHWC = (0, 2, 3, 1)
ELEMENTWISE_CODES = {
    "Add": "ADD",
    "Div": "DIV",
    "Exp": "EXP",
    "HardSwish": "HARD_SWISH",
    "Log": "LOG",
    "Max": "MAXIMUM",
    "Min": "MINIMUM",
    "Mul": "MUL",
    "Neg": "NEG",
    "Pow": "POW",
    "PRelu": "PRELU",
    "Relu": "RELU",
    "Sigmoid": "LOGISTIC",
    "Sqrt": "SQRT",
    "Sub": "SUB",
}
ELEMENTWISE_OPTIONS = {"Add": "AddOptionsT", "Div": "DivOptionsT", "Mul": "MulOptionsT", "Sub": "SubOptionsT"}


def convert_graph(model: onnx.ModelProto) -> Subgraph:
    """Every value of `model` must have an inferred shape. Its image inputs become NHWC."""
    graph, converter = ir.from_proto(model).graph, _Converter()
    for value in graph.inputs:
        layout = NHWC if len(_get_shape(value)) == 4 else _get_default_layout(value)
        converter.tensors[value] = {layout: Tensor(_get_shape(value, layout))}
        converter.subgraph.inputs[str(value.name)] = converter.tensors[value][layout]
    for node in graph:
        converter.convert_node(node)
    for value in graph.outputs:
        converter.subgraph.outputs[str(value.name)] = converter.get_tensor(value, _get_default_layout(value))
    return converter.subgraph


class _Converter:
    def __init__(self) -> None:
        self.subgraph = Subgraph()
        self.tensors: dict[ir.Value, dict[Layout, Tensor]] = {}  # the first layout is the one that was computed
        self.constants: dict[tuple[ir.Value, Layout], Tensor] = {}

    def convert_node(self, node: Any) -> None:
        attributes = {name: attribute.value for name, attribute in node.attributes.items()}
        match node.op_type:
            case "Constant":
                pass
            case "Conv":
                self._convert_convolution(node, attributes)
            case "MaxPool" | "AveragePool":
                self._convert_pooling(node, attributes)
            case "Resize" if attributes.get("mode", "nearest") == "nearest":
                size = Tensor.from_array(_get_shape(node.outputs[0])[2:], "int32")
                self._emit_node(node, NHWC, "RESIZE_NEAREST_NEIGHBOR", [size], schema.ResizeNearestNeighborOptionsT())
            case "Gemm":
                layout: Layout = (0, 1) if attributes.get("transB") else (1, 0)
                parameters = [self.get_tensor(node.inputs[1], layout), self._get_bias(node)]
                self._emit_node(node, (0, 1), "FULLY_CONNECTED", parameters, schema.FullyConnectedOptionsT())
            case "Transpose":
                layouts = self.tensors[node.inputs[0]].items()
                self.tensors[node.outputs[0]] = {
                    tuple(map(list(attributes["perm"]).index, layout)): tensor for layout, tensor in layouts
                }
            case "Reshape" | "Flatten" | "Squeeze" | "Unsqueeze" | "Identity":
                self._emit_reshape(node, self.get_tensor(node.inputs[0], _get_default_layout(node.inputs[0])))
            case "Slice" | "Split" | "Gather":
                self._convert_slicing(node, attributes)
            case "ReduceMean" | "ReduceMax":
                layout = _get_default_layout(node.inputs[0])
                axes = Tensor.from_array(_get_constant(node.inputs[1]) % len(layout), "int32")
                options = schema.ReducerOptionsT(keepDims=bool(attributes.get("keepdims", 1)))
                inputs, code = (
                    [self.get_tensor(node.inputs[0], layout), axes],
                    "MEAN" if "Mean" in node.op_type else "REDUCE_MAX",
                )
                output = self._emit(code, inputs, _get_shape(node.outputs[0]), options)
                self.tensors[node.outputs[0]] = {_get_default_layout(node.outputs[0]): output}
            case _:
                self._convert_in_any_layout(node, attributes)

    def get_tensor(self, value: ir.Value, layout: Layout) -> Tensor:
        if value not in self.tensors:
            if (value, layout) not in self.constants:
                data = _get_constant(value)
                data = data.reshape((1,) * (len(layout) - data.ndim) + data.shape)
                self.constants[value, layout] = Tensor.from_array(data.transpose(layout))
            return self.constants[value, layout]
        tensors = self.tensors[value]
        if len(layout) != len(default_layout := _get_default_layout(value)):  # it is broadcast
            return self.get_tensor(value, default_layout)
        if layout not in tensors:
            source_layout, source = next(iter(tensors.items()))
            permutation = Tensor.from_array([source_layout.index(axis) for axis in layout], "int32")
            tensors[layout] = self._emit("TRANSPOSE", [source, permutation], _get_shape(value, layout))
        return tensors[layout]

    def _convert_in_any_layout(self, node: Any, attributes: dict[str, Any]) -> None:
        layouts = [next(iter(self.tensors[value])) for value in node.inputs if value in self.tensors]
        default_layout = _get_default_layout(node.outputs[0])
        layout = layouts[0] if all(len(layout) == len(default_layout) for layout in layouts) else default_layout
        if node.op_type == "Pad" and attributes.get("mode", "constant") == "constant":
            pads = _get_constant(node.inputs[1]).reshape(2, -1).T[list(layout)]
            return self._emit_node(node, layout, "PAD", [Tensor.from_array(pads, "int32")])
        first, *others = (None if value is None else self.get_tensor(value, layout) for value in node.inputs)
        operands: list[Any] = others
        assert first is not None
        match node.op_type:
            case "Concat":
                options: Any = schema.ConcatenationOptionsT(axis=layout.index(attributes["axis"] % len(layout)))
                self._emit_node(node, layout, "CONCATENATION", operands, options)
            case "Clip":
                for code, bound in zip(("MAXIMUM", "MINIMUM"), others, strict=False):
                    first = first if bound is None else self._emit(code, [first, bound], first.shape)
                self.tensors[node.outputs[0]] = {layout: first}
            case "Reciprocal":
                output = self._emit("DIV", [Tensor.from_array(1), first], first.shape, schema.DivOptionsT())
                self.tensors[node.outputs[0]] = {layout: output}
            case "LeakyRelu":
                self._emit_node(node, layout, "LEAKY_RELU", [], schema.LeakyReluOptionsT(attributes["alpha"]))
            case name if name in ELEMENTWISE_CODES:
                options = getattr(schema, ELEMENTWISE_OPTIONS[name])() if name in ELEMENTWISE_OPTIONS else None
                self._emit_node(node, layout, ELEMENTWISE_CODES[name], operands, options)
            case name:
                raise FacetrainError(f"this network's {name} operator has no LiteRT translation; use --format onnx")
        return None

    def _convert_convolution(self, node: Any, attributes: dict[str, Any]) -> None:
        output_count, input_count, *kernel_size = _get_shape(node.inputs[1])
        dilation_height, dilation_width = dilations = attributes.get("dilations", (1, 1))
        extents = [(size - 1) * dilation + 1 for size, dilation in zip(kernel_size, dilations, strict=True)]
        source, options = self._pad_windows(node, attributes, extents, 0)
        options |= {"dilationHFactor": dilation_height, "dilationWFactor": dilation_width}
        if input_count == 1 and (group_count := attributes.get("group", 1)) > 1:
            code, layout = "DEPTHWISE_CONV_2D", (1, 2, 3, 0)
            encoded: Any = schema.DepthwiseConv2DOptionsT(depthMultiplier=output_count // group_count, **options)
        else:
            code, layout, encoded = "CONV_2D", NHWC, schema.Conv2DOptionsT(**options)
        inputs = [source, self.get_tensor(node.inputs[1], layout), self._get_bias(node)]
        self.tensors[node.outputs[0]] = {NHWC: self._emit(code, inputs, _get_shape(node.outputs[0], NHWC), encoded)}

    def _convert_pooling(self, node: Any, attributes: dict[str, Any]) -> None:
        height, width = attributes["kernel_shape"]
        code, fill = ("MAX_POOL_2D", np.finfo(np.float32).min) if node.op_type == "MaxPool" else ("AVERAGE_POOL_2D", 0)
        source, options = self._pad_windows(node, attributes, (height, width), fill)
        encoded = schema.Pool2DOptionsT(filterHeight=height, filterWidth=width, **options)
        self.tensors[node.outputs[0]] = {NHWC: self._emit(code, [source], _get_shape(node.outputs[0], NHWC), encoded)}

    def _pad_windows(
        self, node: Any, attributes: dict[str, Any], extents: Sequence[int], fill: Any
    ) -> tuple[Tensor, dict[str, int]]:
        """Return the input, padded explicitly unless LiteRT's `SAME` is equivalent, and the window options."""
        source, strides = self.get_tensor(node.inputs[0], NHWC), np.array(attributes.get("strides", (1, 1)))
        input_size, output_size = np.array(source.shape[1:3]), np.array(_get_shape(node.outputs[0])[2:])
        before = np.array(attributes.get("pads", (0, 0))[:2])
        total = np.maximum((output_size - 1) * strides + extents - input_size, before)
        is_same = (output_size == -(-input_size // strides)).all() and (before == total // 2).all()
        is_same = is_same and not attributes.get("count_include_pad")
        if total.any() and not is_same:
            pads = Tensor.from_array([(0, 0), *zip(before, total - before, strict=True), (0, 0)], "int32")
            code, inputs = ("PADV2", [source, pads, Tensor.from_array(fill)]) if fill else ("PAD", [source, pads])
            source = self._emit(code, inputs, (1, *(input_size + total).tolist(), source.shape[3]))
        padding = schema.Padding.SAME if is_same else schema.Padding.VALID
        return source, {"padding": padding, "strideH": int(strides[0]), "strideW": int(strides[1])}

    def _convert_slicing(self, node: Any, attributes: dict[str, Any]) -> None:
        shape, axis = _get_shape(node.inputs[0]), attributes.get("axis", 0)
        layout = (
            _get_default_layout(node.inputs[0])
            if node.op_type == "Gather"
            else next(iter(self.tensors[node.inputs[0]]))
        )
        source, starts = self.get_tensor(node.inputs[0], layout), np.zeros(len(shape), int)

        def emit_slice(size: Sequence[int]) -> Tensor:
            begin = (starts % shape)[list(layout)]
            return self._emit("SLICE", [source, *(Tensor.from_array(v, "int32") for v in (begin, size))], tuple(size))

        if node.op_type == "Gather":  # of one index
            sizes = list(shape)
            starts[axis], sizes[axis] = _get_constant(node.inputs[1]).item(), 1
            return self._emit_reshape(node, emit_slice(sizes))
        if node.op_type == "Slice":
            starts[_get_constant(node.inputs[3])] = _get_constant(node.inputs[1])
        for output in node.outputs:
            self.tensors[output] = {layout: emit_slice(_get_shape(output, layout))}
            starts[axis] += _get_shape(output)[axis]
        return None

    def _get_bias(self, node: Any) -> Tensor:
        has_bias = len(node.inputs) > 2 and node.inputs[2] is not None
        return Tensor.from_array(
            _get_constant(node.inputs[2]) if has_bias else np.zeros(_get_shape(node.outputs[0])[1])
        )

    def _emit_reshape(self, node: Any, source: Tensor) -> None:
        shape = _get_shape(node.outputs[0])
        output = self._emit("RESHAPE", [source, Tensor.from_array(shape, "int32")], shape)
        self.tensors[node.outputs[0]] = {_get_default_layout(node.outputs[0]): output}

    def _emit_node(self, node: Any, layout: Layout, code: str, operands: list[Tensor], options: Any = None) -> None:
        """Emit one operator on the node's first input and `operands`, with its input and output in `layout`."""
        inputs = [self.get_tensor(node.inputs[0], layout), *operands]
        self.tensors[node.outputs[0]] = {layout: self._emit(code, inputs, _get_shape(node.outputs[0], layout), options)}
        if code == "RELU" and len(node.inputs[0].uses()) == 1 and not node.inputs[0].is_graph_output():
            producer = next((op for op in self.subgraph.operators if op.output is inputs[0]), None)
            if producer and hasattr(producer.options, "fusedActivationFunction") and producer.code != "CONCATENATION":
                producer.options.fusedActivationFunction = schema.ActivationFunctionType.RELU
                self.tensors[node.outputs[0]] = {layout: producer.output}

    def _emit(self, code: str, inputs: list[Tensor], shape: tuple[int, ...], options: Any = None) -> Tensor:
        self.subgraph.operators.append(Operator(code, inputs, Tensor(shape), options))
        return self.subgraph.operators[-1].output


def _get_shape(value: Any, layout: Layout | None = None) -> tuple[int, ...]:
    shape = value.shape.numpy()
    return shape if layout is None else tuple(shape[axis] for axis in layout)


def _get_default_layout(value: ir.Value) -> Layout:
    return tuple(range(len(_get_shape(value))))


def _get_constant(value: ir.Value) -> np.ndarray:
    if (tensor := ir.convenience.get_const_tensor(value)) is None:
        raise FacetrainError(f"this network computes its operand {value.name} at run time; use --format onnx")
    return tensor.numpy()
