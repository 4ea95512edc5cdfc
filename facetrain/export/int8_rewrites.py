"""Exact rewrites of a quantized graph, for ONNX Runtime, which runs an int8 trunk in channels-last layout."""

from typing import Any

import numpy as np
import onnx
from onnxscript import ir, rewriter

TO_CHANNELS_LAST, TO_CHANNELS_FIRST = [0, 2, 3, 1], [0, 3, 1, 2]


class _PredictorAsMatMul(rewriter.RewriteRuleClassBase):
    """A float 1x1 convolution of the trunk's output needs two layout conversions; a matrix product needs none."""

    def pattern(self, op: Any, x: Any, scale: Any, zero: Any, weight: Any, bias: Any) -> Any:
        predictions = op.Conv(op.DequantizeLinear(x, scale, zero), weight, bias, strides=[1, 1], pads=[0] * 4, group=1)
        return op.Transpose(predictions, perm=TO_CHANNELS_LAST)

    def check(self, op: Any, *_: Any, **values: Any) -> Any:
        weight = values["weight"]
        return weight.const_value is not None and tuple(weight.const_value.shape[2:]) == (1, 1)

    def rewrite(self, op: Any, x: Any, scale: Any, zero: Any, weight: Any, bias: Any) -> Any:
        matrix = op.Constant(value=ir.tensor(weight.const_value.numpy()[:, :, 0, 0].T.copy()))
        features = op.Transpose(op.DequantizeLinear(x, scale, zero), perm=TO_CHANNELS_LAST)
        return op.Add(op.MatMul(features, matrix), bias)


class _UpsamplingAsGather(rewriter.RewriteRuleClassBase):
    """`Resize` copies a channels-last map one byte at a time, and `Gather` one pixel or one row at a time."""

    def pattern(self, op: Any, x: Any, scale: Any, zero: Any, factors: Any) -> Any:
        settings = {"mode": "nearest", "nearest_mode": "floor", "coordinate_transformation_mode": "asymmetric"}
        return op.Resize(op.DequantizeLinear(x, scale, zero), None, factors, **settings)

    def check(self, op: Any, *_: Any, **values: Any) -> Any:
        factors = values["factors"]
        return factors.const_value is not None and factors.const_value.numpy().tolist() == [1, 1, 2, 2]

    def rewrite(self, op: Any, x: Any, scale: Any, zero: Any, factors: Any) -> Any:
        def requantize(values: Any) -> Any:
            """ONNX Runtime runs a copying operator on integers if it lies between such pairs."""
            return op.DequantizeLinear(op.QuantizeLinear(values, scale, zero), scale, zero)

        zero_index, one, two = (op.Constant(value=ir.tensor(np.array(value, np.int64))) for value in range(3))
        values = op.Transpose(op.DequantizeLinear(x, scale, zero), perm=TO_CHANNELS_LAST)
        for axis in (2, 1):
            length = op.Squeeze(op.Shape(x, start=axis + 1, end=axis + 2))
            indices = op.Div(op.Range(zero_index, op.Mul(length, two), one), two)
            values = op.Gather(requantize(values), indices, axis=axis)
        return op.Transpose(requantize(values), perm=TO_CHANNELS_FIRST)


def rewrite_for_channels_last(model: onnx.ModelProto) -> onnx.ModelProto:
    rules = [rule_class.rule(remove_nodes=False) for rule_class in (_PredictorAsMatMul, _UpsamplingAsGather)]
    return rewriter.rewrite(model, rules)
