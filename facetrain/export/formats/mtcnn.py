"""MTCNN as three ONNX graphs, each verified against its network."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch.export import Dim

from facetrain.core.errors import FacetrainError
from facetrain.core.image_io import get_sample_image_path, read_image
from facetrain.export.graphs import trace_module
from facetrain.export.parity import SCORE_TOLERANCE
from facetrain.inference.cascades.mtcnn import STAGE_INPUT_SIZES, STAGE_NAMES, Mtcnn
from facetrain.inference.cascades.serialization import open_stage_networks
from facetrain.models.detectors.mtcnn import ScoringNet, StageNet

OUTPUT_NAMES = ("scores", "offsets", "landmarks")
TEST_SIZES = ((60, 90), (24, 24), (48, 48))  # for each stage


def export_mtcnn(
    networks: Sequence[StageNet],
    settings: Mtcnn,
    threads: int | None = None,
    device: str = "cpu",
    runtime: str = "auto",
) -> Mtcnn:
    """Return a copy of `settings` that runs the graphs of `networks`."""
    modules = [ScoringNet(network).cpu().eval() for network in networks]
    graphs = [_trace_stage(module, stage_index) for stage_index, module in enumerate(modules)]
    sessions = open_stage_networks(graphs, "the exported graph", threads, device, runtime)
    portrait = read_image(get_sample_image_path("astronaut.png"))[::3, ::3]
    for name, module, session, (height, width) in zip(STAGE_NAMES, modules, sessions, TEST_SIZES, strict=True):
        images = np.stack([portrait[top:, 50:][:height, :width] for top in (0, 10, 20)])
        pairs = zip(module.predict_arrays(images), session(images), strict=True)
        if runtime != "openvino" and not all(np.allclose(a, b, 0, SCORE_TOLERANCE) for a, b in pairs):  # bfloat16
            raise FacetrainError(f"the export of {name} differs from the network; use runtime torch")
    return replace(settings, networks=sessions, runtime=sessions[0].runtime, threads=sessions[0].threads)


def _trace_stage(module: ScoringNet, stage_index: int) -> bytes:
    shape, axes = (2, STAGE_INPUT_SIZES[stage_index], STAGE_INPUT_SIZES[stage_index], 3), {0: Dim("batch")}
    if stage_index == 0:
        shape, axes = (2, 40, 56, 3), axes | {1: 2 * Dim("rows", min=7), 2: 2 * Dim("columns", min=7)}
    examples = {"images": torch.zeros(shape, dtype=torch.uint8)}
    return trace_module(module, examples, OUTPUT_NAMES[: len(module.net.head)], axes).SerializeToString()
