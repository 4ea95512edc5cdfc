"""Raising a two-stage graph's proposal threshold to suit the score threshold in use.

Kestrel's score is the mean log-odds of its two stages, so a proposal far below the score threshold is almost never
reported. A file holds the low proposal threshold that benchmarks need, and a detector derives its own from it.
"""

import struct

PROPOSAL_THRESHOLD_NAME = "proposal_threshold"  # of a float32 scalar initializer
SCORE_MARGIN, MAX_PROPOSAL_THRESHOLD = 0.3, 0.3
# The serialized `name` field (8) of that TensorProto, and the header of the 4-byte `raw_data` field (9) after it
_FIELD_PREFIX = bytes([8 << 3 | 2, len(PROPOSAL_THRESHOLD_NAME), *PROPOSAL_THRESHOLD_NAME.encode(), 9 << 3 | 2, 4])


def has_proposal_threshold(graph: bytes) -> bool:
    return _FIELD_PREFIX in graph


def raise_proposal_threshold(graph: bytes, score_threshold: float) -> bytes:
    """Return `graph` itself if it has no such initializer, or if the stored value is already high enough.

    The bytes are edited in place because facetrain-inference has no onnx package.
    """
    head, prefix, tail = graph.partition(_FIELD_PREFIX)
    threshold = min(round(float(score_threshold) - SCORE_MARGIN, 2), MAX_PROPOSAL_THRESHOLD)
    if not prefix or threshold <= struct.unpack_from("<f", tail)[0] + 1e-6:
        return graph
    return b"".join([head, prefix, struct.pack("<f", threshold), tail[4:]])
