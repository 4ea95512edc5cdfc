"""Reading an ONNX file's metadata without the onnx package, which facetrain-inference omits, and without a session."""

METADATA_PROPS_FIELD, KEY_FIELD, VALUE_FIELD = 14, 1, 2  # ModelProto and StringStringEntryProto in onnx.proto


def read_onnx_metadata(graph: bytes) -> dict[str, str]:
    """The `metadata_props` of a serialized model. Empty for a damaged file, whose session then reports the cause."""
    from google.protobuf.message import DecodeError

    try:
        entries = [dict(_read_fields(data)) for number, data in _read_fields(graph) if number == METADATA_PROPS_FIELD]
        return {entry.get(KEY_FIELD, b"").decode(): entry.get(VALUE_FIELD, b"").decode() for entry in entries}
    except (DecodeError, UnicodeDecodeError):
        return {}


def _read_fields(message: bytes) -> list[tuple[int, bytes]]:
    """The number and content of each length-delimited field. To `Empty`, every field is an unknown field."""
    from google.protobuf.empty_pb2 import Empty
    from google.protobuf.unknown_fields import UnknownFieldSet

    fields = UnknownFieldSet(Empty.FromString(message))
    return [(field.field_number, field.data) for field in fields if isinstance(field.data, bytes)]
