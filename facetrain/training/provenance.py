"""What a run's result depends on besides its config: the code, the libraries, the hardware and the labels."""

import hashlib
import json
import logging
import platform
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np
import torch

from facetrain.core.file_io import write_file
from facetrain.core.parsing import read_json
from facetrain.core.sample import Sample
from facetrain.evaluation.profiling.latency import describe_hardware
from facetrain.storage.run_directory import RunDirectory
from facetrain.training.distributed import DistributedContext
from facetrain.training.splits import DatasetSplits
from facetrain.version import __version__

log = logging.getLogger(__name__)

Provenance = dict[str, dict[str, Any]]  # by section

CHECKOUT_DIRECTORY = Path(__file__).resolve().parents[2]
LIBRARIES = (
    *("albumentations", "lightning", "numpy", "onnx", "onnxruntime", "onnxscript", "opencv-python-headless"),
    *("pillow", "scikit-learn", "scipy", "timm", "torch", "torchvision"),
)


def collect_provenance(data: DatasetSplits, context: DistributedContext) -> Provenance:
    versions = {"python": platform.python_version(), "cuda": torch.version.cuda}
    for name in LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return {
        "code": {"facetrain": __version__, "commit": get_commit()},
        "libraries": versions,
        "hardware": {
            "cpu": describe_hardware(),
            "thread_count": torch.get_num_threads(),
            "gpu": torch.cuda.get_device_name(0) if torch.cuda.is_available() else None,
            "process_count": context.world_size,
        },
        "labels": {
            "train_sha256": compute_label_digest(data.train),
            "validation_sha256": compute_label_digest(data.benchmark.samples),
        },
    }


def get_commit() -> str | None:
    """Return facetrain's commit, with "-dirty" if tracked files differ, or None if it was not installed from git."""
    with suppress(OSError, subprocess.CalledProcessError, metadata.PackageNotFoundError):
        if (CHECKOUT_DIRECTORY / ".git").exists():
            command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
            return subprocess.check_output(command, cwd=CHECKOUT_DIRECTORY, stderr=subprocess.PIPE, text=True).strip()
        origin = json.loads(metadata.distribution("facetrain").read_text("direct_url.json") or "{}")
        return origin.get("vcs_info", {}).get("commit_id")
    return None


def compute_label_digest(samples: Sequence[Sample]) -> str:
    """Return the SHA-256 of the image names and labels, in order. It does not depend on the dataset's location."""
    names, face_counts = [sample.name for sample in samples], [len(sample.boxes) for sample in samples]
    digest = hashlib.sha256(json.dumps([names, face_counts, samples[0].class_names]).encode())
    for column in zip(*((s.boxes, s.landmarks, s.ignore, s.class_ids) for s in samples), strict=True):
        if arrays := [array for array in column if array is not None]:
            values = np.concatenate(arrays, dtype="<f4", casting="unsafe")
            values[np.isnan(values)] = np.inf  # NaN has many bit patterns
            digest.update(values.tobytes())
    return digest.hexdigest()


def write_provenance(provenance: Provenance, run: RunDirectory) -> None:
    write_file(run.provenance, json.dumps(provenance, indent=2) + "\n")


def warn_about_differences(provenance: Provenance, run: RunDirectory) -> None:
    """Log each value that differs from the record of `run`. Runs of 0.3.1 and earlier have no record."""
    recorded = read_json(run.provenance) if run.provenance.is_file() else {}
    for section, values in provenance.items():
        for key, value in values.items():
            if (recorded_value := recorded.get(section, {}).get(key, value)) != value:
                log.warning("%s.%s is %s, but was %s in %s", section, key, value, recorded_value, run.path)
