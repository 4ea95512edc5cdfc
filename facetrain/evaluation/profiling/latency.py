"""Measuring the latency of detectors on this machine."""

import math
import platform
import re
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from pathlib import Path

import cv2
import numpy as np

from facetrain.core.parallel import get_cpu_count
from facetrain.inference.backend_detector import BackendDetector
from facetrain.inference.detector import Detector

CALLS_PER_ROUND = 4  # the first warms the caches that the other calls evicted, and is not counted


def measure_interleaved[Key: Hashable](calls: Mapping[Key, Callable[[], object]], rounds: int) -> dict[Key, float]:
    """Return each call's median milliseconds. Interleaving makes a change in system load affect all equally."""
    times: dict[Key, list[float]] = {key: [] for key in calls}
    for _ in range(rounds):
        for key, call in calls.items():
            call()
            for _ in range(CALLS_PER_ROUND - 1):
                start_time = time.perf_counter()
                call()
                times[key].append(time.perf_counter() - start_time)
    return {key: 1000 * statistics.median(seconds) for key, seconds in times.items()}


def fit_image_to_frame(image: np.ndarray, height: int, width: int) -> np.ndarray:
    return cv2.resize(image, (width, height), interpolation=cv2.INTER_AREA)


def build_network_input(detector: BackendDetector, image: np.ndarray) -> np.ndarray:
    """Return a batch of the shape that the detector's network receives for `image`."""
    spec = detector.spec
    return spec.pad_input(fit_image_to_frame(image, *spec.input_size) if spec.input_size else image)[None]


def measure_latencies(
    detectors: Sequence[Detector], images: Sequence[np.ndarray], rounds: int
) -> list[dict[str, float]]:
    """For each detector `end_to_end_ms`, from pixels to boxes, and `network_ms` if its network can be run alone.

    Each is the mean over `images` of an image's median. The `rounds` are divided among the images.
    """
    totals: list[dict[str, float]] = [defaultdict(float) for _ in detectors]
    for image in images:
        calls: dict[tuple[int, str], Callable[[], object]] = {}
        for index, detector in enumerate(detectors):
            if isinstance(detector, BackendDetector):
                calls[index, "network_ms"] = partial(detector.thresholded_backend, build_network_input(detector, image))
            calls[index, "end_to_end_ms"] = partial(detector, image)
        for (index, name), milliseconds in measure_interleaved(calls, math.ceil(rounds / len(images))).items():
            totals[index][name] += milliseconds
    return [{name: round(total / len(images), 3) for name, total in by_name.items()} for by_name in totals]


def describe_hardware() -> str:
    cpu_info = Path("/proc/cpuinfo")
    match = re.search(r"model name\s*: (.+)", cpu_info.read_text()) if cpu_info.exists() else None
    processor = match[1] if match else platform.processor() or platform.machine()
    return f"{processor}, {get_cpu_count()} cores, {platform.system()}"
