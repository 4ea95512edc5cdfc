"""One class for each kind of model file. No other module inspects a file's kind.

Torch is imported only for a file that needs it.
"""

import os
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

from facetrain.core.errors import FacetrainError, require_full_install
from facetrain.core.file_io import compute_digest
from facetrain.inference.backends.base import Backend
from facetrain.inference.backends.litert import FILE_IDENTIFIER, open_litert_backend, read_litert_manifest
from facetrain.inference.backends.ncnn import MANIFEST_NAME, open_ncnn_backend
from facetrain.inference.backends.onnx import open_graph_backend
from facetrain.inference.backends.runtime_selection import is_int8_preferred
from facetrain.inference.backends.sessions import SESSIONS
from facetrain.inference.cascades import mtcnn, serialization
from facetrain.inference.cascades.external_proposals import ModelFiles
from facetrain.storage.model_spec import METADATA_KEY
from facetrain.storage.model_zoo import DEFAULT_MODEL, read_manifest, resolve_model_name
from facetrain.storage.onnx_metadata import read_onnx_metadata
from facetrain.storage.run_directory import RunDirectory

if TYPE_CHECKING:
    from facetrain.models.checkpoints import LoadedNetwork

RELEASED_MTCNN_FILE_NAMES = tuple(f"{name}.pt" for name in mtcnn.STAGE_NAMES)
TORCH_SIGNATURES = (b"PK", b"\x80\x02")  # a zip archive, or the legacy pickle
NCNN_SIGNATURE = b"7767517"  # of a .param file
MAX_WEIGHTS_BYTES = 2 << 30  # ONNX's limit
RUNTIMES = ("auto", *SESSIONS, "torch")
DEVICES = ("auto", "cpu", "cuda")

WeightsLike = str | os.PathLike[str] | None


@dataclass(frozen=True)
class ModelArtifact(ABC):
    """A model file. An operation that its kind does not support raises `FacetrainError`."""

    path: Path

    description: ClassVar[str]
    is_checkpoint: ClassVar[bool] = False  # whether `load_network` works
    is_cascade: ClassVar[bool] = False
    cascade_runtime: ClassVar[str] = "auto"  # on which a cascade needs no torch
    uses_torch: ClassVar[bool] = False  # with runtime "auto"; its thread count is then process-wide

    @property
    def provenance(self) -> dict[str, str]:
        return {"weights": str(self.path), "weights_sha256": compute_digest(self.path)}

    def open_backend(self, threads: int | None = None, device: str = "auto", runtime: str = "auto") -> Backend:
        """See `facetrain.load` for the arguments."""
        for name, value, choices in (("runtime", runtime, RUNTIMES), ("device", device, DEVICES)):
            if value not in choices:
                raise FacetrainError(f"there is no {name} {value!r}; use one of {', '.join(choices)}")
        if threads is not None and not (isinstance(threads, int) and threads > 0):
            raise FacetrainError(f"threads must be a positive integer, got {threads!r}")
        return self._open_backend(threads, device, runtime)

    @abstractmethod
    def _open_backend(self, threads: int | None, device: str, runtime: str) -> Backend: ...

    def require_checkpoint(self) -> Path:
        """Return `path` if `load_network` can read it."""
        if not self.is_checkpoint:
            raise FacetrainError(
                f"{self.path} is {self.description}, not a torch checkpoint of one network; "
                "name a run directory, or a .ckpt or .pth file"
            )
        return self.path

    def load_network(self) -> "LoadedNetwork":
        require_full_install(f"loading {self.path} in torch")
        from facetrain.models.checkpoints import load_weights

        return load_weights(self.require_checkpoint())

    def read_onnx_graph(self) -> bytes | None:
        """Return the model as one serialized ONNX graph, or None if it has no such form."""
        return None

    def read_model_files(self) -> ModelFiles:
        """Return the model as one ONNX file, or as the files of a cascade."""
        if self.is_cascade:
            return serialization.encode_cascade(self.open_backend(1, "cpu", self.cascade_runtime))
        if (graph := self.read_onnx_graph()) is None:
            raise FacetrainError(f"{self.path} is {self.description}; name the checkpoint that it was exported from")
        return {serialization.GRAPH_NAME: graph}

    def is_facetrain_export(self) -> bool:
        """Whether this is a single file that `facetrain export` wrote."""
        return False

    def _check_default_runtime(self, device: str, runtime: str) -> None:
        if runtime != "auto" or device == "cuda":
            raise FacetrainError(f"{self.path} is {self.description}; leave the runtime and the device at auto")


class OnnxArtifact(ModelArtifact):
    """An export of facetrain, or a third party's released file."""

    description = "read as an ONNX file"

    def _open_backend(self, threads: int | None, device: str, runtime: str) -> Backend:
        if runtime == "torch":
            self.require_checkpoint()
        return open_graph_backend(self.read_onnx_graph(), self.path, threads, device, runtime)

    def read_onnx_graph(self) -> bytes:
        return self.path.read_bytes()

    def is_facetrain_export(self) -> bool:
        return METADATA_KEY in read_onnx_metadata(self.read_onnx_graph())


class LiteRtArtifact(ModelArtifact):
    description = "a LiteRT file"

    def _open_backend(self, threads: int | None, device: str, runtime: str) -> Backend:
        self._check_default_runtime(device, runtime)
        return open_litert_backend(self.path.read_bytes(), self.path, threads)

    def is_facetrain_export(self) -> bool:
        return read_litert_manifest(self.path.read_bytes(), self.path) is not None


class NcnnArtifact(ModelArtifact):
    """The manifest in the directory of an ncnn export."""

    description = "an ncnn export"

    def _open_backend(self, threads: int | None, device: str, runtime: str) -> Backend:
        self._check_default_runtime(device, runtime)
        return open_ncnn_backend(self.path, threads)


class CheckpointArtifact(ModelArtifact):
    """A checkpoint of facetrain, or a third party's released one."""

    description = "a torch checkpoint"
    is_checkpoint = uses_torch = True

    def _open_backend(self, threads: int | None, device: str, runtime: str) -> Backend:
        if runtime in SESSIONS:
            return open_graph_backend(self.read_onnx_graph(), self.path, threads, device, runtime)
        weights = self.load_network()
        from facetrain.models.backend import TorchBackend

        return TorchBackend(weights.network, weights.spec, device, threads)

    def read_onnx_graph(self) -> bytes:
        weights = self.load_network()
        from facetrain.export.formats.onnx import export_onnx
        from facetrain.export.graphs import serialize_with_spec

        return serialize_with_spec(*export_onnx(weights))


class CascadeArtifact(ModelArtifact):
    """The `detector.json` of a HOG, Viola-Jones or MTCNN run, or of Fast R-CNN with a proposer outside its graph."""

    description = "a cascade"
    is_cascade = True

    def _open_backend(self, threads: int | None, device: str, runtime: str) -> Backend:
        return serialization.read_cascade(self.path, threads, device, runtime)


class ReleasedMtcnnArtifact(ModelArtifact):
    """One of the three state dicts of the released MTCNN. The other two are in the same directory."""

    description = "a cascade"
    is_cascade = uses_torch = True
    cascade_runtime = "onnxruntime"

    def _open_backend(self, threads: int | None, device: str, runtime: str) -> Backend:
        require_full_install(f"loading MTCNN from {self.path.parent}")
        from facetrain.export.formats.mtcnn import export_mtcnn
        from facetrain.models.detectors.mtcnn import RELEASED_SETTINGS, build_torch_cascade, load_released_networks

        networks = load_released_networks(self.path.parent)
        if runtime in SESSIONS:
            return export_mtcnn(networks, RELEASED_SETTINGS, threads, device, runtime)
        return build_torch_cascade(networks, RELEASED_SETTINGS, device, threads)


def find_artifact(
    weights: WeightsLike, runtime: str = "auto", device: str = "auto", *, prefer_checkpoint: bool = False
) -> ModelArtifact:
    """Resolve a model name, a directory or a file.

    In a directory, select the file that suits `runtime` and `device`, or with `prefer_checkpoint` its checkpoint
    if it has one.
    """
    path = resolve_model_name(Path(DEFAULT_MODEL if weights is None else weights).expanduser())
    if runtime == "torch":
        require_full_install("the torch runtime")
    if path.is_dir():
        path = _select_file(RunDirectory(path), runtime, device, prefer_checkpoint)
    if not path.is_file():
        if path.parts and path.parts[0] in (entry.name for entry in read_manifest()):
            require_full_install(str(path))
        raise FacetrainError(
            f"{path} does not exist; name a bundled model, a run directory, a checkpoint or an ONNX file"
        )
    if path.stat().st_size > MAX_WEIGHTS_BYTES:
        raise FacetrainError(f"{path} is over the limit of {MAX_WEIGHTS_BYTES >> 30} GB for weights; check the path")
    return identify_file(path)


def _select_file(run: RunDirectory, runtime: str, device: str, prefer_checkpoint: bool) -> Path:
    paths = [run.best_checkpoint, run.last_checkpoint]
    if runtime != "torch" and device != "cuda":
        paths.insert(len(paths) if prefer_checkpoint else 0, run.float_model)
    other_paths = run.cascade, run.path / RELEASED_MTCNN_FILE_NAMES[0], run.path / MANIFEST_NAME
    first_paths = [run.cascade] if paths[0] == run.float_model else []  # the export of a network that is not one graph
    path = next(filter(Path.is_file, [*first_paths, *paths, *other_paths]), None)
    if path is None:
        names = " or ".join(path.name for path in paths)
        raise FacetrainError(f"{run.path} holds no {names}; name a run directory or a weights file")
    return run.int8_model if path == run.float_model and is_int8_preferred(run.int8_model, runtime, device) else path


def identify_file(path: Path) -> ModelArtifact:
    if path.name in RELEASED_MTCNN_FILE_NAMES:
        return ReleasedMtcnnArtifact(path)
    if path.name == MANIFEST_NAME:
        return NcnnArtifact(path)
    if path.suffix.lower() == ".json":
        return CascadeArtifact(path)
    try:
        with path.open("rb") as file:
            header = file.read(8)
    except OSError as error:
        raise FacetrainError(f"cannot read {path}: {error.strerror}; check its permissions") from error
    if header[4:] == FILE_IDENTIFIER:
        return LiteRtArtifact(path)
    if header.startswith(NCNN_SIGNATURE):
        return NcnnArtifact(path.with_name(MANIFEST_NAME))
    return CheckpointArtifact(path) if header.startswith(TORCH_SIGNATURES) else OnnxArtifact(path)
