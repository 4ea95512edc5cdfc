"""ncnn files, converted by pnnx."""

import subprocess
import tempfile
from pathlib import Path

import onnx

from facetrain.core.errors import FacetrainError
from facetrain.export.static_stages import StaticModel
from facetrain.inference.backends.ncnn import MANIFEST_NAME, open_ncnn_backend
from facetrain.inference.backends.static import StaticBackend


def convert_to_ncnn(model: StaticModel) -> tuple[dict[str, bytes], StaticBackend]:
    """Return the content of each file by name, and a backend that has loaded them."""
    import pnnx

    files = {MANIFEST_NAME: model.manifest.to_json().encode()}
    with tempfile.TemporaryDirectory() as directory:
        manifest_path = Path(directory, MANIFEST_NAME)
        manifest_path.write_bytes(files[MANIFEST_NAME])
        for stage, graph in model.graphs.items():
            onnx.save(graph, Path(directory, f"{stage}.onnx"))
            options = ["fp16=0", f"ncnnparam={stage}.param", f"ncnnbin={stage}.bin"]
            result = subprocess.run([pnnx.EXEC_PATH, f"{stage}.onnx", *options], cwd=directory, capture_output=True)
            if result.returncode:
                cause = result.stderr.decode(errors="replace").strip().rpartition("\n")[2]
                raise FacetrainError(f"pnnx cannot convert this network ({cause}); use --format onnx")
            files |= {name: Path(directory, name).read_bytes() for name in (f"{stage}.param", f"{stage}.bin")}
        try:
            return files, open_ncnn_backend(manifest_path, threads=1)
        except FacetrainError as error:
            raise FacetrainError("this network has a layer that ncnn lacks; use --format onnx") from error
