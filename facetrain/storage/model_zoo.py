"""The trained models that come with the package: a directory like a run's for each, and one manifest."""

import json
from dataclasses import dataclass
from pathlib import Path

DIRECTORY = Path(__file__).resolve().parents[1] / "weights"
MANIFEST_PATH = DIRECTORY / "manifest.json"
DEFAULT_MODEL = "kestrel"


@dataclass(frozen=True)
class ZooResult:
    """The `metrics` of one `file` on a `benchmark`, under a `protocol`."""

    benchmark: str
    protocol: str
    file: str
    metrics: dict[str, float]


@dataclass(frozen=True)
class ZooEntry:
    """One model of the manifest. `sha256` maps the name of each of its files to that file's digest."""

    name: str
    parameters: int
    results: list[ZooResult]
    training_data: str
    recipe: str
    license: str
    sha256: dict[str, str]

    def get_wider_metrics(self, file_name: str | None = None) -> dict[str, float]:
        """Return the first WIDER FACE result, which is at native size; of that file, if `file_name` is set."""
        results = (result for result in self.results if result.benchmark == "WIDER FACE")
        return next((result.metrics for result in results if file_name in (None, result.file)), {})


def read_manifest() -> list[ZooEntry]:
    entries = json.loads(MANIFEST_PATH.read_bytes())
    return [ZooEntry(**entry | {"results": [ZooResult(**result) for result in entry["results"]]}) for entry in entries]


def find_most_accurate_model() -> Path:
    """Return the directory of the installed model with the highest Hard AP."""
    entries = (entry for entry in read_manifest() if (DIRECTORY / entry.name).is_dir())
    return DIRECTORY / max(entries, key=lambda entry: entry.get_wider_metrics().get("hard", 0)).name


def read_bundled_metrics(path: Path) -> dict[str, float]:
    """Return the manifest's WIDER FACE result for the file at `path`; empty unless that file is bundled."""
    entries = (entry for entry in read_manifest() if path.parent == DIRECTORY / entry.name)
    return next((entry.get_wider_metrics(path.name) for entry in entries), {})


def resolve_model_name(path: Path) -> Path:
    """The bundled directory for `NAME`, or its file for `NAME/FILE`. The user's own weights at `path` come first."""
    is_user_weights = path.is_file() or any(path.glob("*.ckpt")) or any(path.glob("*.onnx"))
    is_zoo_name = len(path.parts) in (1, 2) and path.parts[0].isidentifier() and (DIRECTORY / path.parts[0]).is_dir()
    is_bundled = is_zoo_name and (len(path.parts) == 1 or (DIRECTORY / path).is_file())
    return DIRECTORY / path if is_bundled and not is_user_weights else path
