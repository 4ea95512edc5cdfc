"""Put trained weights into the package as the bundled model NAME, and record their digests in the manifest.

    python scripts/bundle_model.py NAME WEIGHTS [--int8 WIDER_DIR] [--threshold T]

The int8 file is checked on each installed runtime, so install the openvino extra first. NAME needs an entry in the
manifest; copy its results there from `facetrain eval -w NAME`.
"""

import argparse
import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
from runs import run_facetrain

from facetrain.core.file_io import compute_digest, write_file
from facetrain.loading import find_checkpoint
from facetrain.models.checkpoints import EMA_PREFIX, load_weights, read_checkpoint, write_checkpoint
from facetrain.storage import model_zoo
from facetrain.storage.model_spec import METADATA_KEY, ModelSpec
from facetrain.storage.run_directory import RunDirectory

MIN_HALVED_SIZE = 2500  # a stem has fewer weights; it reads raw pixels, which would magnify its rounding


def strip_checkpoint(path: Path, threshold: float | None) -> dict:
    """The averaged weights alone, with kernels in half precision."""
    checkpoint = read_checkpoint(path)
    metadata = checkpoint[METADATA_KEY]
    if threshold is not None:
        metadata["spec"] = replace(ModelSpec.from_json(metadata["spec"], path), threshold=threshold).to_json()
    state = {name: tensor for name, tensor in checkpoint["state_dict"].items() if name.startswith(EMA_PREFIX)}
    state |= {name: tensor.half() for name, tensor in state.items() if tensor.ndim == 4}
    return {"state_dict": state, METADATA_KEY: metadata}


def halve_kernels(path: Path) -> None:
    """Store a graph's large kernels in half precision. Runtimes widen them once, as they load it."""
    model = onnx.load(path)
    kernels = {node.input[1] for node in model.graph.node if node.op_type == "Conv"}
    for tensor in model.graph.initializer:
        if (name := tensor.name) in kernels and (values := onnx.numpy_helper.to_array(tensor)).size > MIN_HALVED_SIZE:
            tensor.CopyFrom(onnx.numpy_helper.from_array(values.astype(np.float16), f"{name}.half"))
            model.graph.node.insert(0, onnx.helper.make_node("Cast", [tensor.name], [name], to=onnx.TensorProto.FLOAT))
    onnx.save(model, path)


def update_manifest(directory: Path) -> None:
    entries = json.loads(model_zoo.MANIFEST_PATH.read_bytes())
    (entry,) = (entry for entry in entries if entry["name"] == directory.name)
    entry["parameters"] = load_weights(directory / "best.ckpt").network.parameter_count
    entry["sha256"] = {path.name: compute_digest(path) for path in sorted(directory.iterdir())}
    write_file(model_zoo.MANIFEST_PATH, json.dumps(entries, indent=2) + "\n")


def bundle_model(name: str, weights: Path, wider_directory: Path | None, threshold: float | None = None) -> None:
    directory = model_zoo.DIRECTORY / name
    write_checkpoint(strip_checkpoint(find_checkpoint(weights), threshold), directory / "best.ckpt")
    (directory / RunDirectory.int8_model).unlink(missing_ok=True)  # it holds the previous weights
    run_facetrain("export", "-w", directory, "--output", directory / RunDirectory.float_model)
    halve_kernels(directory / RunDirectory.float_model)
    if wider_directory:
        run_facetrain(
            "export", "-w", directory, "--output", directory / RunDirectory.int8_model, "--int8", "-d", wider_directory
        )
    update_manifest(directory)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("name", choices=[entry.name for entry in model_zoo.read_manifest()])
    parser.add_argument("weights", type=Path)
    parser.add_argument("--int8", type=Path, metavar="WIDER_DIR", help="also quantize, on these images")
    parser.add_argument("--threshold", type=float, help="replaces the default threshold that the run selected")
    args = parser.parse_args()

    bundle_model(args.name, args.weights, args.int8, args.threshold)


if __name__ == "__main__":
    main()
