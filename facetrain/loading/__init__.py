"""From a model name or path to a `Detector`."""

from collections.abc import Sequence
from pathlib import Path

from facetrain.core.errors import FacetrainError
from facetrain.core.exports import export_lazily
from facetrain.inference.backend_detector import BackendDetector
from facetrain.inference.backends.onnx import open_graph_backend as open_graph_backend
from facetrain.inference.tta.rotation import RotatedDetector, Rotations
from facetrain.loading.artifacts import DEVICES as DEVICES
from facetrain.loading.artifacts import RUNTIMES as RUNTIMES
from facetrain.loading.artifacts import WeightsLike, find_artifact
from facetrain.storage.model_spec import ModelSpec

__getattr__ = export_lazily(__name__, {"ProposerFile": "proposers"})


def load(
    weights: WeightsLike = None,
    *,
    threshold: float | None = None,
    size: str | int = "auto",
    threads: int | None = None,
    device: str = "auto",
    runtime: str = "auto",
    rotations: Rotations | None = None,
) -> BackendDetector:
    """Load a detector.

    Args:
        weights: The name of a bundled model (see `facetrain models`), a run directory, a checkpoint, an exported
            file, or the released YuNet, SCRFD, FaceBoxes or MTCNN. Default: "kestrel".
        threshold: The minimum score to report. Default: the model's, which was selected on validation.
        size: "auto" detects faces of every size in an image of any size. "native" is one pass at the image's size,
            an integer is one pass with the long side resized to it, and "3x" is one upscaled pass.
        threads: For each call. Default: every core that the process may use.
        device: "auto", "cpu" or "cuda".
        runtime: "onnxruntime", "openvino", "torch", or "auto" for the fastest installed one on which export
            verified the file's accuracy.
        rotations: Detect faces at any angle, and return their `angles`. A number of evenly spaced views (True is
            8), or a list of the expected angles, in degrees counter-clockwise. Each view costs one pass.
    """
    artifact = find_artifact(weights, runtime, device)
    backend = artifact.open_backend(threads, device, runtime)
    if rotations is None or rotations is False:
        return BackendDetector(backend, threshold, size, source=artifact.provenance)
    return RotatedDetector(rotations, backend, threshold, size, source=artifact.provenance)


def find_checkpoint(weights: WeightsLike) -> Path:
    """Return the torch checkpoint that `weights` names, or raise `FacetrainError`."""
    return find_artifact(weights, "torch").require_checkpoint()


def export_untrained_graph(model: str, config_dirs: Sequence[Path] = (), frame: tuple[int, int] | None = None) -> bytes:
    """Export `model=...` with random weights, for timing. A fixed `frame`, as (height, width), exports faster."""
    from facetrain.configuration.compose import compose_config, instantiate_config
    from facetrain.export.formats.onnx import export_onnx
    from facetrain.export.graphs import serialize_with_spec
    from facetrain.models.backend import calibrate_batch_norm
    from facetrain.models.checkpoints import LoadedNetwork

    config = compose_config([f"model={model}"], config_dirs)
    if config["model"] is None:
        raise FacetrainError(f"{model} is a cascade, whose speed depends on its weights; name a run of it")
    network = instantiate_config(config["model"])
    weights = LoadedNetwork(calibrate_batch_norm(network), ModelSpec(network.stride, **config["inference"]))
    size = frame and (frame[0] + -frame[0] % network.stride, frame[1] + -frame[1] % network.stride)
    return serialize_with_spec(*export_onnx(weights, size))
