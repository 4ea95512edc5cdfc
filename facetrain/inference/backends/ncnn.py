"""Running an ncnn export: a manifest, and a `.param` and a `.bin` file for each stage."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from facetrain.core.errors import FacetrainError, require_module
from facetrain.core.file_io import read_text
from facetrain.core.parallel import get_cpu_count
from facetrain.inference.backends.static import STAGE_INPUT_NAMES, StaticBackend, StaticManifest

MANIFEST_NAME = "ncnn.json"


def open_ncnn_backend(manifest_path: Path, threads: int | None = None) -> StaticBackend:
    require_module("ncnn", str(manifest_path))
    import ncnn

    manifest, threads = StaticManifest.from_json(read_text(manifest_path), manifest_path), threads or get_cpu_count()
    networks = {stage: ncnn.Net() for stage in STAGE_INPUT_NAMES if stage in manifest.output_names}
    for stage, network in networks.items():
        options = network.opt
        options.num_threads = threads
        # The graph decodes boxes, which 16-bit floats would round by up to several pixels.
        options.use_fp16_packed = options.use_fp16_storage = options.use_fp16_arithmetic = False
        options.use_bf16_storage = False
        for suffix, load_file in ((".param", network.load_param), (".bin", network.load_model)):
            path = manifest_path.with_name(stage + suffix)
            if not path.is_file() or load_file(str(path)):
                raise FacetrainError(f"{path} is missing or damaged; copy the whole directory, or export it again")

    def run_stage(stage: str, inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        outputs = {}
        with networks[stage].create_extractor() as extractor:
            for index, name in enumerate(STAGE_INPUT_NAMES[stage]):
                (array,) = inputs[name]
                array = np.ascontiguousarray(array.transpose(2, 0, 1) if array.ndim == 3 else array)
                extractor.input(f"in{index}", ncnn.Mat(array).clone())  # cloning aligns the channels
            for index, name in enumerate(manifest.output_names[stage]):
                status, output = extractor.extract(f"out{index}")
                if status:
                    raise FacetrainError(f"ncnn fails on {stage}.param with status {status}; use the ONNX file")
                outputs[name] = np.array(output)
        return outputs

    return StaticBackend(manifest, run_stage, "ncnn", threads)
