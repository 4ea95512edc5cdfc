"""Comparing models by size, MACs, latency and AP, in a table and a plot."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from importlib.metadata import version
from itertools import cycle
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from facetrain.core.file_io import write_file
from facetrain.evaluation.profiling.complexity import count_macs, count_weights
from facetrain.evaluation.profiling.latency import (
    build_network_input,
    describe_hardware,
    fit_image_to_frame,
    measure_latencies,
)
from facetrain.evaluation.reporting.plots import open_chart
from facetrain.evaluation.reporting.tables import format_markdown_table
from facetrain.inference.backend_detector import BackendDetector
from facetrain.inference.backends.sessions import SESSIONS
from facetrain.inference.detector import Detector

FILE_NAMES = ("benchmark.json", "benchmark.md", "ap_latency.png")  # of `save_report`
DISTRIBUTIONS = {name: name for name in (*SESSIONS, "ncnn")} | {"litert": "ai-edge-litert"}  # by runtime
AP_NAMES = ("easy", "medium", "hard", "ap50", "ap", "ap_all", "demo_ap")


@dataclass(frozen=True)
class ProfiledModel:
    name: str
    graph: bytes | None  # None if the model is not one ONNX graph
    detector: Detector
    metrics: dict[str, Any] = field(default_factory=dict)


def compare_models(
    profiled_models: Sequence[ProfiledModel],
    source_images: Sequence[np.ndarray],
    sizes: Sequence[tuple[int, int]],
    threads: int,
    rounds: int,
) -> dict[str, Any]:
    """Measure on `source_images`, resized to each height and width. The result is plain data."""
    cv2.setNumThreads(threads)
    models = [_describe_model(profiled) for profiled in profiled_models]
    for height, width in sizes:
        images = [fit_image_to_frame(image, height, width) for image in source_images]
        timings = measure_latencies([profiled.detector for profiled in profiled_models], images, rounds)
        for model, profiled, timing in zip(models, profiled_models, timings, strict=True):
            if profiled.graph and isinstance(profiled.detector, BackendDetector):
                input_size = build_network_input(profiled.detector, images[0]).shape[1:3]
                timing["macs"] = count_macs(profiled.graph, *input_size)
            model["sizes"][f"{height}x{width}"] = timing
    runtimes = sorted({model["protocol"]["runtime"] for model in models} & DISTRIBUTIONS.keys())
    libraries = ", ".join(
        [*(f"{name} {version(DISTRIBUTIONS[name])}" for name in runtimes), f"OpenCV {cv2.__version__}"]
    )
    return {
        "hardware": describe_hardware(),
        "threads": threads,
        "images": len(source_images),
        "libraries": libraries,
        "models": models,
    }


def _describe_model(profiled: ProfiledModel) -> dict[str, Any]:
    protocol, graph = profiled.detector.protocol, profiled.graph
    return {
        "name": profiled.name,
        "parameters": graph and (protocol.get("origin", {}).get("parameters") or count_weights(graph)),
        "bytes": graph and len(graph),
        "ap": {name: profiled.metrics[name] for name in AP_NAMES if name in profiled.metrics},
        "partial": bool(profiled.metrics.get("partial")),
        "sizes": {},
        "protocol": protocol,
    }


def format_table(report: dict[str, Any]) -> str:
    sizes = list(report["models"][0]["sizes"])
    rows = []
    for model in report["models"]:
        macs, timings = model["sizes"][sizes[-1]].get("macs"), model["sizes"].values()
        ap = "  ".join(f"{name} {value:.3f}" for name, value in model["ap"].items()) + " (partial)" * model["partial"]
        rows.append(
            [
                model["name"],
                f"{model['parameters']:,}" if model["bytes"] else "-",
                f"{model['bytes'] / 1e6:.2f}" if model["bytes"] else "-",
                f"{macs / 1e6:,.0f}" if macs else "-",
            ]
            + [
                " / ".join(f"{timing[key]:.2f}" if key in timing else "-" for key in ("network_ms", "end_to_end_ms"))
                for timing in timings
            ]
            + [ap or "-"]
        )
    method = (
        "Times are median milliseconds, for the network alone / end to end (pad, network, decode, suppress). "
        f"Images averaged: {report['images']}. Threads: {report['threads']}. "
        f"{report['hardware']}; {report['libraries']}.\n"
    )
    return (
        format_markdown_table(["Model", "Parameters", "MB", f"MMACs at {sizes[-1]}", *sizes, "AP"], rows)
        + "\n"
        + method
    )


def save_report(report: dict[str, Any], directory: Path) -> None:
    write_file(directory / "benchmark.json", json.dumps(report, indent=2) + "\n")
    write_file(directory / "benchmark.md", format_table(report))
    # Only values of one metric share an axis.
    name = next((name for name in AP_NAMES[1:] if any(name in model["ap"] for model in report["models"])), None)
    if name is None:
        return
    size = list(report["models"][0]["sizes"])[-1]
    labels = f"End-to-end latency at {size}, ms", f"AP ({name})"
    with open_chart(
        directory / "ap_latency.png", f"{report['hardware']}; threads: {report['threads']}", labels
    ) as axes:
        for model, marker in zip((model for model in report["models"] if name in model["ap"]), cycle("osD^v<>")):
            label = " " + model["name"].replace("$", r"\$") + " (partial)" * model["partial"]  # as typed, even "_a$b$"
            axes.scatter(model["sizes"][size]["end_to_end_ms"], model["ap"][name], marker=marker, label=label)
        axes.set_position((0.11, 0.11, 0.6, 0.81))  # inside the axes, the legend can cover a point
        axes.legend(fontsize=7, loc="upper left", bbox_to_anchor=(1, 1))
        axes.margins(0.15)
        axes.set_xlim(left=0)
