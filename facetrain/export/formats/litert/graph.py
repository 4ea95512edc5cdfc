"""An editable form of a LiteRT graph, and its serialization."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.tools.flatbuffer_utils import convert_object_to_bytearray

SCHEMA_VERSION = 3
MAX_LEGACY_OPCODE = 127


@dataclass(eq=False)
class Tensor:
    shape: tuple[int, ...]
    dtype: str = "float32"
    data: np.ndarray | None = None  # of a constant
    quantization: Any = None  # a `schema.QuantizationParametersT`

    @classmethod
    def from_array(cls, values: Any, dtype: str = "float32", quantization: Any = None) -> "Tensor":
        data = np.asarray(values, dtype)
        return cls(data.shape, dtype, data, quantization)


@dataclass(eq=False)
class Operator:
    code: str  # a name in `schema.BuiltinOperator`
    inputs: list[Tensor]
    output: Tensor
    options: Any = None  # a `schema.*OptionsT`


@dataclass
class Subgraph:
    inputs: dict[str, Tensor] = field(default_factory=dict)
    outputs: dict[str, Tensor] = field(default_factory=dict)
    operators: list[Operator] = field(default_factory=list)  # in topological order

    def find_required_operators(self, tensors: set[Tensor]) -> list[Operator]:
        """Return the operators that `tensors` depend on."""
        required = set(tensors)
        for operator in reversed(self.operators):
            if operator.output in required:
                required.update(operator.inputs)
        return [operator for operator in self.operators if operator.output in required]


def serialize_model(subgraphs: Mapping[str, Subgraph], metadata: Mapping[str, str]) -> bytes:
    """Each subgraph gets a signature under its key. Operators that no output depends on are omitted."""
    buffers, codes = [schema.BufferT()], list[str]()  # buffer 0 is the empty one
    model: Any = schema.ModelT(version=SCHEMA_VERSION, subgraphs=[], signatureDefs=[], buffers=buffers)

    def add_buffer(content: bytes) -> int:
        buffers.append(schema.BufferT(data=np.frombuffer(content, np.uint8)))
        return len(buffers) - 1

    for key, subgraph in subgraphs.items():
        operators = subgraph.find_required_operators(set(subgraph.outputs.values()))
        used = [*subgraph.inputs.values(), *(tensor for op in operators for tensor in (*op.inputs, op.output))]
        indices = {tensor: index for index, tensor in enumerate(dict.fromkeys(used))}
        names = {tensor: name for name, tensor in (subgraph.inputs | subgraph.outputs).items()}
        codes += sorted({operator.code for operator in operators} - set(codes))
        inputs, outputs = (
            [schema.TensorMapT(name=name, tensorIndex=indices[tensor]) for name, tensor in ports.items()]
            for ports in (subgraph.inputs, subgraph.outputs)
        )
        tensors = [
            schema.TensorT(
                shape=list(tensor.shape),
                type=getattr(schema.TensorType, tensor.dtype.upper()),
                buffer=0 if tensor.data is None else add_buffer(tensor.data.tobytes()),
                name=names.get(tensor, f"{key}_{index}"),
                quantization=tensor.quantization,
                hasRank=True,
            )
            for tensor, index in indices.items()
        ]
        model.signatureDefs.append(
            schema.SignatureDefT(inputs=inputs, outputs=outputs, signatureKey=key, subgraphIndex=len(model.subgraphs))
        )
        model.subgraphs.append(
            schema.SubGraphT(
                tensors=tensors,
                inputs=[port.tensorIndex for port in inputs],
                outputs=[port.tensorIndex for port in outputs],
                operators=[_encode_operator(operator, codes, indices) for operator in operators],
                name=key,
            )
        )
    model.operatorCodes = [
        schema.OperatorCodeT(builtinCode=number, deprecatedBuiltinCode=min(number, MAX_LEGACY_OPCODE))
        for number in (getattr(schema.BuiltinOperator, code) for code in codes)
    ]
    model.metadata = [schema.MetadataT(name=name, buffer=add_buffer(text.encode())) for name, text in metadata.items()]
    return bytes(convert_object_to_bytearray(model))


def _encode_operator(operator: Operator, codes: list[str], indices: Mapping[Tensor, int]) -> Any:
    options_name = type(operator.options).__name__.removesuffix("T") if operator.options else "NONE"
    return schema.OperatorT(
        opcodeIndex=codes.index(operator.code),
        inputs=[indices[tensor] for tensor in operator.inputs],
        outputs=[indices[operator.output]],
        builtinOptionsType=getattr(schema.BuiltinOptions, options_name),
        builtinOptions=operator.options,
    )
