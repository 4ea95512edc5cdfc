"""`export_model`: select the output path, export, and write without destroying a file."""

import logging
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from facetrain.core.errors import FacetrainError
from facetrain.core.file_io import remove_partial_files, write_file
from facetrain.datasets.formats.registry import detect_formats
from facetrain.evaluation.benchmarks.registry import TRAINABLE_MODES, open_splits
from facetrain.evaluation.evaluator import format_metrics
from facetrain.evaluation.reporting.tables import format_markdown_table
from facetrain.evaluation.run_lookup import find_default_weights, read_training_history
from facetrain.export.options import SUFFIXES, ExportOptions
from facetrain.inference.backends.ncnn import MANIFEST_NAME
from facetrain.inference.cascades import serialization
from facetrain.inference.cascades.external_proposals import ModelFiles
from facetrain.loading.artifacts import ReleasedMtcnnArtifact, WeightsLike, find_artifact, identify_file
from facetrain.storage import model_zoo
from facetrain.storage.output_directory import OutputDirectory, create_archive_directory
from facetrain.storage.run_directory import RunDirectory

if TYPE_CHECKING:
    from facetrain.evaluation.benchmarks.base import Benchmark
    from facetrain.export.runtime_trials import RuntimeTrial

log = logging.getLogger(__name__)


def export_model(
    weights: WeightsLike = None,
    output_path: str | os.PathLike[str] | None = None,
    *,
    format: str = "onnx",
    size: tuple[int, int] | None = None,
    opencv: bool = False,
    nms: bool = False,
    threshold: float | None = None,
    int8: bool = False,
    dataset_directory: str | os.PathLike[str] | None = None,
    mode: str | None = None,
    classes: Sequence[str] | None = None,
    label_orientation: str | None = None,
) -> Path:
    """Export a checkpoint, verify the result on its runtime, write it, and return its path.

    Progress and the AP table are logged at level INFO.

    Args:
        weights: A bundled model, a run directory or a checkpoint. Default: the newest finished run under `output/`,
            or else "kestrel".
        output_path: A file; for ncnn and for a model that is not one graph, a directory. Default: a new path beside
            the checkpoint.
        format: "onnx", "ncnn" or "litert".
        size: A static input height and width. Default: any size for ONNX, and otherwise 480 x 640.
        opencv: Write the ONNX layout that `cv2.FaceDetectorYN` loads.
        nms: Put thresholding and NMS in the ONNX graph.
        threshold: The minimum score to store. Default: the model's.
        int8: Quantize, calibrating on the training images of `dataset_directory`.
        dataset_directory: Labeled images, on which the export's AP is measured.
        mode: Their label format. Default: detected.
        classes: Those of their classes that are faces. Default: all.
        label_orientation: "displayed" or "stored", for images with an EXIF rotation.
    """
    options = ExportOptions(format, size, opencv, nms, threshold, int8)
    if int8 and not dataset_directory:
        raise FacetrainError("--int8 needs images to calibrate and to score on; name their directory with -d")
    if opencv and dataset_directory:
        raise FacetrainError("an --opencv file is neither quantized nor scored; omit --int8 and -d")
    artifact = find_artifact(weights or find_default_weights(), "torch")
    requested_path = None if output_path is None else Path(output_path).expanduser()
    has_options = options != ExportOptions() or bool(dataset_directory)
    if isinstance(artifact, ReleasedMtcnnArtifact):
        return _export_cascade(artifact.read_model_files, artifact.path, requested_path or Path("mtcnn"), has_options)
    if artifact.is_cascade:
        raise FacetrainError(f"{artifact.path.parent} is a cascade, and runs without torch; there is nothing to export")
    checkpoint_path, network = artifact.require_checkpoint(), artifact.load_network()

    from facetrain.export.exporter import ExportData, export_network
    from facetrain.export.formats.external_proposals import export_proposal_cascade

    if not network.network.is_one_graph:
        return _export_cascade(
            lambda: serialization.encode_cascade(export_proposal_cascade(network)),
            checkpoint_path,
            requested_path or checkpoint_path.with_suffix(""),
            has_options,
        )
    path = requested_path or _select_default_path(checkpoint_path, options)
    if format == "ncnn":
        output_directory = _open_output_directory(path, [MANIFEST_NAME])
    else:
        _check_output_file(path, checkpoint_path, SUFFIXES[format])
    root = Path(dataset_directory).expanduser() if dataset_directory else None
    mode = (mode or _detect_mode(root)) if root else None
    log.info("Exporting %s", checkpoint_path)
    data = None
    if root and mode:
        history = read_training_history(checkpoint_path, network.spec.origin)
        data = ExportData(*open_splits(mode, root, history, classes=classes, label_orientation=label_orientation))
    exported = export_network(network, options, data)
    summary = _report_trials(exported.trials, data.benchmark) if data else "matches the checkpoint"
    if isinstance(exported.content, bytes):
        byte_count, archive_note = len(exported.content), _write_export(exported.content, path, checkpoint_path)
    else:
        _write_files(exported.content, output_directory)
        byte_count, archive_note = sum(map(len, exported.content.values())), output_directory.describe_archive()
    log.info("Wrote %s (%.2f MB), which %s%s", path, byte_count / 1e6, summary, archive_note)
    return path


def _export_cascade(encode_files: Callable[[], ModelFiles], source_path: Path, path: Path, has_options: bool) -> Path:
    if has_options:
        raise FacetrainError(f"{source_path} is exported only as several ONNX files; omit all options but --output")
    log.info("Exporting %s", source_path)
    files = encode_files()
    output_directory = _open_output_directory(path, list(files))
    _write_files(files, output_directory)
    log.info("Wrote %s, which match the weights, to %s%s", ", ".join(files), path, output_directory.describe_archive())
    return path


def _write_files(files: ModelFiles, output_directory: OutputDirectory) -> None:
    with output_directory.stage_files() as directory:
        for name, content in files.items():
            write_file(directory / name, content)


def _report_trials(trials: Sequence["RuntimeTrial"], benchmark: "Benchmark") -> str:
    """Log the table, and return its conclusion."""
    from facetrain.export.runtime_trials import AP_TOLERANCE, select_accurate_runtimes

    header = ["Precision", "Runtime", "ms at 640 x 480", f"AP on {len(benchmark.samples)} images"]
    rows = [
        [trial.precision, trial.runtime, f"{trial.milliseconds:.2f}", format_metrics(trial.metrics)] for trial in trials
    ]
    log.info("%s", "\n".join([format_markdown_table(header, rows), *benchmark.notes]))
    return f"keeps the AP within {AP_TOLERANCE} on {' and '.join(select_accurate_runtimes(trials)) or 'NO runtime'}"


def _detect_mode(directory: Path) -> str:
    formats = detect_formats(directory)
    if "wider_face" in formats:
        return "widerface"
    if len(formats) != 1 or formats[0] not in TRAINABLE_MODES:
        raise FacetrainError(f"{directory} holds {' and '.join(formats) or 'no known'} labels; name the format with -e")
    return formats[0]


def _select_default_path(checkpoint_path: Path, options: ExportOptions) -> Path:
    run = RunDirectory(checkpoint_path.parent)
    path = checkpoint_path.with_name(checkpoint_path.stem + options.file_name_suffix)
    if checkpoint_path.is_relative_to(model_zoo.DIRECTORY):
        path = Path(run.path.name + options.file_name_suffix)
    elif options == ExportOptions(int8=True) and checkpoint_path == run.best_checkpoint and run.float_model.exists():
        path = run.int8_model
    if path.exists():
        raise FacetrainError(f"{path} exists; to replace it, name it with --output")
    return path


def _open_output_directory(path: Path, file_names: Sequence[str]) -> OutputDirectory:
    if path.suffix.lower() in (".onnx", ".tflite", ".param", ".bin"):
        raise FacetrainError(f"this export has several files, so {path} must be a directory; name one with --output")
    return OutputDirectory(path, "export", file_names)


def _check_output_file(path: Path, checkpoint_path: Path, suffix: str) -> None:
    if path.suffix.lower() != suffix:
        raise FacetrainError(f"{path} does not end in {suffix}; give --output a name that does")
    run = RunDirectory(path.parent)
    is_in_run = run.best_checkpoint.exists() or run.last_checkpoint.exists()
    if is_in_run and path in (run.float_model, run.int8_model) and not _is_own_model_file(path, checkpoint_path):
        raise FacetrainError(
            f"{path} is the model file of other weights than {checkpoint_path}; choose another --output"
        )
    if path.exists() and not (path.is_file() and identify_file(path).is_facetrain_export()):
        raise FacetrainError(f"{path} exists, and is not an export of facetrain; move it, or choose another --output")


def _is_own_model_file(path: Path, checkpoint_path: Path) -> bool:
    """Whether `path` is the ONNX file that is loaded in place of `checkpoint_path` when their directory is named."""
    run = RunDirectory(checkpoint_path.parent)
    is_model_file = path.parent.resolve() == run.path.resolve() and run.path / path.name in (
        run.float_model,
        run.int8_model,
    )
    return is_model_file and checkpoint_path in (run.best_checkpoint, run.last_checkpoint)


def _write_export(content: bytes, path: Path, checkpoint_path: Path) -> str:
    """If `path` holds another export, archive that first, and return a note that names the archive."""
    remove_partial_files(path)
    archive_note = ""
    if path.exists() and not _is_own_model_file(path, checkpoint_path) and path.read_bytes() != content:
        archive_path = create_archive_directory(path.parent)
        write_file(archive_path / path.name, path.read_bytes())
        archive_note = f"; the earlier file is in {archive_path}"
    write_file(path, content)
    return archive_note
