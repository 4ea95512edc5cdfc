"""Tracing a torch module into one self-contained ONNX graph."""

import logging
import sys
import warnings
from collections.abc import Container, Mapping, Sequence
from itertools import chain
from typing import Any

import onnx
import torch
from onnx_ir.passes.common import DeduplicateInitializersPass
from onnxscript import ir
from torch import Tensor, nn

from facetrain.core.errors import FacetrainError, get_first_line
from facetrain.storage.model_spec import METADATA_KEY, ModelSpec
from facetrain.version import __version__

OPSET = 18
MAX_TRACED_GRAPHS = 32
MODULE_INTERNALS = frozenset(vars(nn.Module()))

# Tracing takes 5 to 13 s, and does not depend on the weights. So the runs of a sweep share an unoptimized graph.
_traced_graphs: dict[tuple, ir.Model] = {}


def trace_module(
    module: nn.Module, examples: Mapping[str, Tensor], output_names: Sequence[str], *dynamic_axes: Any
) -> onnx.ModelProto:
    """`examples` has the inputs by name. `dynamic_axes` map the axes of each input to `torch.export.Dim`s."""
    for library in ("torch.onnx", "onnxscript", "onnx_ir"):
        logging.getLogger(library).setLevel(logging.ERROR)
    state = dict(chain(module.named_parameters(remove_duplicate=False), module.named_buffers(remove_duplicate=False)))
    shapes = [(name, tensor.shape, tensor.dtype) for name, tensor in (state | dict(examples)).items()]
    key = _describe_architecture(module.eval()), repr((shapes, output_names, dynamic_axes))
    with warnings.catch_warnings(action="ignore"):
        if key not in _traced_graphs:
            if len(_traced_graphs) >= MAX_TRACED_GRAPHS:
                del _traced_graphs[next(iter(_traced_graphs))]
            _traced_graphs[key] = _trace_without_weights(module, examples, output_names, dynamic_axes, state)
        program = torch.onnx.ONNXProgram(_traced_graphs[key].clone(), None)
        for name, value in program.model.graph.initializers.items():
            if name in state:
                value.const_value = ir.tensor(state[name].detach().contiguous().numpy(), name=name)
        _unshare_normalized_kernels(program.model.graph)
        program.optimize()
        DeduplicateInitializersPass(size_limit=sys.maxsize)(program.model)
    model = program.model_proto
    remove_annotations(model.graph)
    model.producer_name, model.producer_version = "facetrain", __version__
    return model


def _unshare_normalized_kernels(graph: ir.Graph) -> None:
    """Give each convolution before a batch normalization its own initializers.

    The optimizer fuses the two only then, and a downscaled pass uses each initializer twice.
    """
    for index, node in enumerate(graph):
        if node.op_type == "Conv" and any(user.op_type == "BatchNormalization" for user in node.outputs[0].consumers()):
            for input_index, value in enumerate(node.inputs):
                if value is not None and value.is_initializer() and len(value.uses()) > 1:
                    copy = ir.val(f"{value.name}_{index}", const_value=value.const_value)
                    graph.register_initializer(copy)
                    node.replace_input_with(input_index, copy)


def _describe_architecture(module: nn.Module) -> tuple:
    """Return the name, the class and the plain attributes of each submodule."""
    return tuple(
        (name, type(part), repr([item for item in vars(part).items() if item[0] not in MODULE_INTERNALS]))
        for name, part in module.named_modules(remove_duplicate=False)
    )


def _trace_without_weights(
    module: nn.Module,
    examples: Mapping[str, Tensor],
    output_names: Sequence[str],
    dynamic_axes: Any,
    state_names: Container[str],
) -> ir.Model:
    try:
        program = torch.onnx.export(
            module,
            tuple(examples.values()),
            input_names=list(examples),
            output_names=list(output_names),
            dynamic_shapes=dynamic_axes or None,
            opset_version=OPSET,
            optimize=False,
            verbose=False,
        )
    except torch.onnx.OnnxExporterError as error:
        cause = get_first_line(error.__cause__ or error)
        raise FacetrainError(f"torch cannot export this network ({cause}); use its checkpoint") from error
    assert program is not None
    model = program.model.clone()
    for name, value in model.graph.initializers.items():
        if name in state_names:
            value.const_value = None
    for node in model.graph.all_nodes():
        node.meta.clear()  # it refers to torch's graph, and so to the weights
    return model


def remove_annotations(graph: onnx.GraphProto) -> None:
    """Remove inferred shapes, and stack traces, which hold paths of the exporting machine."""
    del graph.value_info[:]
    for part in (graph, *graph.node, *graph.input, *graph.output, *graph.initializer):
        del part.metadata_props[:]


def serialize_with_spec(model: onnx.ModelProto, spec: ModelSpec) -> bytes:
    """Return the file's content, with `spec` in its metadata. The plain keys serve readers without a JSON parser."""
    plain = {key: str(getattr(spec, key)) for key in ("stride", "padding", "threshold", "suppression", "iou")}
    onnx.helper.set_model_props(model, {METADATA_KEY: spec.to_json()} | plain)
    return model.SerializeToString()
