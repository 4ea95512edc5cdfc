"""Static int8 quantization of a LiteRT subgraph's trunk. As in the ONNX file, predictors and decoding stay in float."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from facetrain.export.formats.litert.graph import Operator, Subgraph, Tensor, serialize_model
from facetrain.inference.backends.litert import create_stage_runner

OUTPUT_CHANNEL_AXES = {"CONV_2D": 0, "DEPTHWISE_CONV_2D": 3}  # of the kernel
SCALE_PRESERVING_CODES = ("PAD", "MAX_POOL_2D", "RESIZE_NEAREST_NEIGHBOR")
MIN_RANGE = 1e-4
MAX_BIAS = 1 << 30  # leaves headroom in the int32 accumulator


def quantize_subgraph(subgraph: Subgraph, feeds: Iterable[Mapping[str, np.ndarray]]) -> Subgraph:
    """Calibrate on `feeds`. The inputs and outputs stay in float."""
    convolution_inputs = {operator.inputs[0] for operator in subgraph.operators if operator.code in OUTPUT_CHANNEL_AXES}
    trunk = subgraph.find_required_operators(convolution_inputs)
    ranges = _measure_ranges(subgraph, [*subgraph.inputs.values(), *(operator.output for operator in trunk)], feeds)
    operators: list[Operator] = []
    quantized: dict[Tensor, Tensor] = {}

    def quantize_input(tensor: Tensor) -> Tensor:
        if tensor not in quantized:
            quantized[tensor] = Tensor(tensor.shape, "int8", quantization=_compute_quantization(*ranges[tensor]))
            operators.append(Operator("QUANTIZE", [tensor], quantized[tensor]))
        return quantized[tensor]

    for operator in subgraph.operators:
        source, *operands = operator.inputs
        quantization = _compute_quantization(*ranges[operator.output]) if operator.output in ranges else None
        if quantization and operator.code in OUTPUT_CHANNEL_AXES:
            inputs = [quantize_input(source), *_quantize_parameters(operator, quantized[source].quantization.scale[0])]
        elif quantization and operator.code == "ADD" and all(tensor in quantized for tensor in operator.inputs):
            inputs = [quantized[tensor] for tensor in operator.inputs]
        elif (
            operator.code in SCALE_PRESERVING_CODES
            and source in ranges
            and (source in quantized or operator.code == "PAD")
        ):
            inputs, quantization = [quantize_input(source), *operands], quantized[source].quantization
        else:
            operators.append(operator)
            continue
        quantized[operator.output] = output = Tensor(operator.output.shape, "int8", quantization=quantization)
        # Serialization drops the dequantization if only int8 operators read the output.
        operators += [
            replace(operator, inputs=inputs, output=output),
            Operator("DEQUANTIZE", [output], operator.output),
        ]
    return replace(subgraph, operators=operators)


def _measure_ranges(
    subgraph: Subgraph, tensors: list[Tensor], feeds: Iterable[Mapping[str, np.ndarray]]
) -> dict[Tensor, np.ndarray]:
    """Return each tensor's minimum and maximum, averaged over the images so that outliers do not widen the range."""
    outputs = {f"tensor_{index}": tensor for index, tensor in enumerate(tensors)}
    run_stage = create_stage_runner(serialize_model({"calibration": replace(subgraph, outputs=outputs)}, {}), 1)
    results = (run_stage("calibration", feed) for feed in feeds)
    extremes = [[(result[name].min(), result[name].max()) for name in outputs] for result in results]
    return dict(zip(tensors, np.mean(extremes, axis=0), strict=True))


def _compute_quantization(minimum: float, maximum: float) -> Any:
    minimum, maximum = min(float(minimum), 0), max(float(maximum), MIN_RANGE)
    scale = (maximum - minimum) / 255
    return schema.QuantizationParametersT(scale=[scale], zeroPoint=[round(-minimum / scale) - 128])


def _quantize_parameters(convolution: Operator, input_scale: float) -> list[Tensor]:
    """Return the kernel, symmetric for each output channel, and the bias."""
    kernel, bias, axis = convolution.inputs[1].data, convolution.inputs[2].data, OUTPUT_CHANNEL_AXES[convolution.code]
    assert kernel is not None and bias is not None
    scales = np.abs(kernel).max(axis=tuple({0, 1, 2, 3} - {axis}), keepdims=True).clip(min=MIN_RANGE) / 127
    scales = np.maximum(scales, np.abs(bias).reshape(scales.shape) / (input_scale * MAX_BIAS))

    def create_tensor(values: np.ndarray, scales: np.ndarray, dtype: str, axis: int) -> Tensor:
        quantization = schema.QuantizationParametersT(
            scale=scales.ravel().tolist(), zeroPoint=[0] * scales.size, quantizedDimension=axis
        )
        return Tensor.from_array(np.round(values / scales), dtype, quantization)

    return [create_tensor(kernel, scales, "int8", axis), create_tensor(bias, scales.ravel() * input_scale, "int32", 0)]
