"""Running other projects' ONNX files as they were released: YuNet's (and so OpenCV's) and SCRFD's."""

from abc import ABC, abstractmethod
from functools import lru_cache
from typing import TYPE_CHECKING

import cv2
import numpy as np

from facetrain.core.errors import FacetrainError, require_module
from facetrain.inference.backends.base import Candidates
from facetrain.inference.backends.sessions import Session
from facetrain.storage.model_spec import METADATA_KEY, ModelSpec

if TYPE_CHECKING:
    import onnx

STRIDES = (8, 16, 32)
YUNET_OUTPUTS = [f"{name}_{stride}" for name in ("cls", "obj", "bbox", "kps") for stride in STRIDES]
YUNET_SPEC = ModelSpec(32, threshold=0.5, iou=0.45, largest_face=384, origin={"model": "YuNet, as released"})
SCRFD_SPEC = ModelSpec(32, threshold=0.5, iou=0.45, largest_face=384, origin={"model": "SCRFD, as released"})


class ThirdPartyBackend(ABC):
    """Decodes on NumPy what the graph leaves undecoded. The graphs take one image at a time."""

    spec: ModelSpec

    def __init__(self, session: Session) -> None:
        self.session, self.threads, self.runtime = session, session.threads, session.runtime

    @abstractmethod
    def predict_image(self, image: np.ndarray) -> tuple[np.ndarray, ...]:
        """Return one image's boxes, scores and, optionally, landmarks."""

    def __call__(self, images: np.ndarray) -> Candidates:
        return Candidates(*(np.stack(parts) for parts in zip(*map(self.predict_image, images), strict=True)))


class YuNetBackend(ThirdPartyBackend):
    """The layout that `cv2.FaceDetectorYN` reads, which facetrain's OpenCV profile has too."""

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        spec_json = session.metadata.get(METADATA_KEY)
        self.spec = ModelSpec.from_json(spec_json, session.source) if spec_json else YUNET_SPEC

    def predict_image(self, image: np.ndarray) -> tuple[np.ndarray, ...]:
        outputs = self.session(_convert_to_planes(image, bgr=True), YUNET_OUTPUTS)
        classes, objectness, offsets, points = _concatenate_levels(outputs)
        corners, strides = _build_grid(*image.shape[:2], anchor_count=1)
        centers, half_sizes = corners + offsets[:, :2] * strides, np.exp(offsets[:, 2:]) * (strides / 2)
        boxes = np.concatenate([centers - half_sizes, centers + half_sizes], axis=1)
        return boxes, (classes * objectness)[:, 0], _decode_points(points, corners, strides)


class ScrfdBackend(ThirdPartyBackend):
    """Scores, distances to the box's four sides and optionally landmarks, for two anchors in each cell."""

    spec = SCRFD_SPEC

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self.names = [output.name for output in sorted(session.outputs, key=lambda output: output.shape[-1])]

    def predict_image(self, image: np.ndarray) -> tuple[np.ndarray, ...]:
        scores, distances, *points = _concatenate_levels(
            self.session((_convert_to_planes(image, bgr=False) - 127.5) / 128, self.names)
        )
        corners, strides = _build_grid(*image.shape[:2], anchor_count=2)
        boxes = np.concatenate([corners - distances[:, :2] * strides, corners + distances[:, 2:] * strides], axis=1)
        return boxes, scores[:, 0], *(_decode_points(offsets, corners, strides) for offsets in points)


def open_third_party_backend(session: Session) -> ThirdPartyBackend:
    """Identify the layout by its outputs."""
    value_counts = sorted(
        output.shape[-1] for output in session.outputs if output.shape and isinstance(output.shape[-1], int)
    )
    backend_class: type[ThirdPartyBackend]
    if {output.name for output in session.outputs} == set(YUNET_OUTPUTS):
        backend_class = YuNetBackend
    elif value_counts in ([1] * 3 + [4] * 3, [1] * 3 + [4] * 3 + [10] * 3):
        backend_class = ScrfdBackend
    else:
        raise FacetrainError(f"{session.source} is not in facetrain's, YuNet's or SCRFD's layout; use one that is")
    if all(isinstance(size, int) for size in session.input.shape[2:]):
        require_module("onnx", f"{session.source}, whose input size is fixed,")
        session = type(session)(_make_graph_dynamic(session.graph), session.source, session.threads, session.device)
    backend = backend_class(session)
    try:
        backend.predict_image(np.zeros((64, 96, 3), np.uint8))
    except Exception as error:  # the runtimes' exceptions share no base class
        raise FacetrainError(f"{session.source} runs at one size only; export it with a dynamic size") from error
    return backend


def _make_graph_dynamic(graph: bytes) -> bytes:
    import onnx

    return make_input_size_dynamic(onnx.load_model_from_string(graph)).SerializeToString()


def make_input_size_dynamic(model: "onnx.ModelProto") -> "onnx.ModelProto":
    """Make a static graph's height and width symbolic. Its convolutions do not depend on them."""
    _, _, height, width = model.graph.input[0].type.tensor_type.shape.dim
    height.dim_param, width.dim_param = "height", "width"
    for output in model.graph.output:
        output.type.tensor_type.shape.dim[-2].dim_param = f"priors_{output.name}"
    del model.graph.value_info[:]
    return model


def _convert_to_planes(image: np.ndarray, bgr: bool) -> np.ndarray:
    planes = cv2.split(image)
    return np.array(planes[::-1] if bgr else planes, np.float32)[None]


def _concatenate_levels(outputs: list[np.ndarray]) -> list[np.ndarray]:
    """Concatenate each group of three levels into one `[K, values]` array."""
    flat = [output.reshape(-1, output.shape[-1]) for output in outputs]
    return [np.concatenate(flat[start : start + len(STRIDES)]) for start in range(0, len(flat), len(STRIDES))]


@lru_cache(maxsize=8)
def _build_grid(height: int, width: int, anchor_count: int) -> tuple[np.ndarray, np.ndarray]:
    """The top-left corner `[K, 2]` and the stride `[K, 1]` of each prior's cell."""
    corners = [np.mgrid[:height:s, :width:s][::-1].reshape(2, -1).T.repeat(anchor_count, axis=0) for s in STRIDES]
    strides = np.repeat(STRIDES, [len(level) for level in corners])
    return np.concatenate(corners).astype(np.float32), strides[:, None].astype(np.float32)


def _decode_points(offsets: np.ndarray, corners: np.ndarray, strides: np.ndarray) -> np.ndarray:
    return (offsets * strides + np.tile(corners, 5)).reshape(-1, 5, 2)
