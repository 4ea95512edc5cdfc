"""Train, score and export tiny face detectors, and put them to work."""

from typing import TYPE_CHECKING

from facetrain.core.detections import Detections
from facetrain.core.errors import FacetrainError
from facetrain.core.exports import export_lazily
from facetrain.inference.detector import Detector
from facetrain.loading import load
from facetrain.media.blur import blur
from facetrain.media.crop import align, crop
from facetrain.media.draw import draw
from facetrain.media.jobs.run import detect_files
from facetrain.media.streaming import detect_stream
from facetrain.training.api import train_model
from facetrain.version import __version__

if TYPE_CHECKING:
    from facetrain.api.comparison import compare_runs as compare_runs
    from facetrain.api.evaluation import evaluate_model as evaluate_model
    from facetrain.api.export import export_model as export_model

# These need the full install, so they are not in `__all__`.
__getattr__ = export_lazily(
    __name__,
    {
        "compare_runs": "api.comparison",
        "evaluate_model": "api.evaluation",
        "export_model": "api.export",
    },
)

__all__ = [
    "Detections",
    "Detector",
    "FacetrainError",
    "__version__",
    "align",
    "blur",
    "crop",
    "detect_files",
    "detect_stream",
    "draw",
    "load",
    "train_model",
]
