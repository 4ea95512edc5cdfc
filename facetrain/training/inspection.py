"""`facetrain inspect`: statistics and problems of a run's data, and how well the model's priors cover it."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, count, islice
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch

from facetrain.configuration.schema import TrainConfig
from facetrain.core.boxes import compute_box_areas
from facetrain.core.detections import Detections
from facetrain.core.errors import FacetrainError
from facetrain.core.file_io import write_file
from facetrain.core.image_io import read_image, write_image
from facetrain.core.parallel import get_cpu_count, thread_map
from facetrain.core.sample import Sample
from facetrain.data.cpu.image_cache import ImageCache
from facetrain.data.cpu.pipeline import Augmentation
from facetrain.data.cpu.source import BatchBlockDataset
from facetrain.evaluation.reporting.plots import open_chart
from facetrain.media.draw import draw_outlines
from facetrain.models.detectors.dense import DenseDetector
from facetrain.objectives.assigners.base import Targets
from facetrain.objectives.assigners.max_iou import find_overlapping_anchors
from facetrain.training.network.data_module import build_targets
from facetrain.training.network.procedure import assemble_module
from facetrain.training.splits import DatasetSplits

PERCENTILES = (0, 5, 25, 50, 75, 95, 100)
COVERAGE_IOU, MAX_COVERAGE_FACE_COUNT, COVERAGE_CANVAS_SIZE = 0.35, 20_000, 2048
GRID_COLUMN_COUNT, GRID_ROW_COUNT, TILE_SIZE = 6, 4, 256
FACE_COLOR, IGNORED_COLOR = (0, 230, 90), (255, 150, 0)


@dataclass(frozen=True)
class Inspection:
    """`summary` is plain data, `face_sizes` is by split, and `sample_grid` shows augmented training crops."""

    summary: dict[str, Any]
    face_sizes: dict[str, np.ndarray]
    sample_grid: np.ndarray

    def save(self, directory: Path) -> None:
        _plot_sizes(self.face_sizes, directory / "sizes.png")
        write_image(directory / "samples.jpg", self.sample_grid)
        write_file(directory / "problems.txt", "".join(f"{line}\n" for line in self.summary["problems"]))
        write_file(directory / "inspection.json", json.dumps(self.summary, indent=2) + "\n")


def inspect_dataset(config: TrainConfig) -> Inspection:
    module, augmentation = assemble_module(config)
    data = DatasetSplits.load(config)
    splits = {"train": data.train, "held out" if data.held_out else "validation": list(data.benchmark.samples)}
    boxes = {name: np.concatenate([s.boxes[~s.ignore] for s in samples]) for name, samples in splits.items()}
    areas = {name: compute_box_areas(boxes[name]) for name in splits}
    sizes = {name: np.sqrt(areas[name][areas[name] > 0]) for name in splits}
    sample_grid = _draw_sample_grid(data.train, augmentation, config.seed)
    decoding_errors = thread_map(_find_decoding_error, chain.from_iterable(splits.values()), get_cpu_count())
    summary = {
        "splits": {name: _summarize_split(samples, sizes[name]) for name, samples in splits.items()},
        "model": config.name,
        "reachable": _compute_prior_coverage(module.ema_network, boxes["train"], module.spec.largest_face),
        "notes": data.notes,
        "problems": list(dict.fromkeys([*data.problems, *filter(None, decoding_errors)])),
    }
    return Inspection(summary, sizes, sample_grid)


def _find_decoding_error(sample: Sample) -> str | None:
    """A run reads only the image headers in advance; this decodes the image."""
    try:
        read_image(sample.path)
    except FacetrainError as error:
        return str(error)
    return None


def _summarize_split(samples: Sequence[Sample], sizes: np.ndarray) -> dict[str, Any]:
    percentiles = np.percentile(sizes, PERCENTILES).round(1).tolist() if len(sizes) else []
    return {
        "images": len(samples),
        "without faces": sum(bool(sample.ignore.all()) for sample in samples),
        "faces": len(sizes),
        "with landmarks": sum(int(np.isfinite(sample.landmarks).any(axis=(1, 2)).sum()) for sample in samples),
        "ignored": sum(int(sample.ignore.sum()) for sample in samples),
        "sizes": dict(zip(PERCENTILES, percentiles, strict=False)),
    }


def _compute_prior_coverage(network: DenseDetector, face_boxes: np.ndarray, max_face_size: int) -> float:
    """Return the fraction of faces, at their native size, that some prior can match.

    An anchor needs an IoU of `COVERAGE_IOU`. A point must lie inside a face of at most `max_face_size`.
    """
    boxes = torch.from_numpy(face_boxes[:: len(face_boxes) // MAX_COVERAGE_FACE_COUNT + 1])
    # The prior grid is periodic in the stride, so every face can be translated to the center of one canvas.
    centers = (boxes[:, :2] + boxes[:, 2:]) / 2
    boxes = boxes + (centers % network.stride + COVERAGE_CANVAS_SIZE // 2 - centers).repeat(1, 2)
    feature_maps = [torch.empty(0, 0, *[COVERAGE_CANVAS_SIZE // stride] * 2) for stride in network.priors.strides]
    priors, targets = network.priors(feature_maps), Targets(boxes, *torch.zeros(4, len(boxes)))
    if network.priors.anchored:
        face_indices, _, overlaps = find_overlapping_anchors(priors, targets, COVERAGE_IOU)
        face_indices = face_indices[overlaps >= COVERAGE_IOU]
    else:
        radii = torch.minimum(targets.sizes[:, None] / 2, priors.anchor_types.strides)
        face_indices = priors.near(targets.centers, radii)[0]
        face_indices = face_indices[targets.sizes[face_indices].amax(dim=1) <= max_face_size]
    return len(face_indices.unique()) / len(boxes)


def _plot_sizes(sizes_by_split: dict[str, np.ndarray], path: Path) -> None:
    bins = np.geomspace(2, max(1024, *(sizes.max(initial=0) for sizes in sizes_by_split.values())), 37).tolist()
    with open_chart(path, "Face sizes", ("Square root of the box area, pixels", "Fraction of the faces")) as axes:
        for name, sizes in sizes_by_split.items():
            weights = np.ones(len(sizes)) / max(1, len(sizes))
            axes.hist(sizes, bins, weights=weights, histtype="step", linewidth=2, label=name)
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter("{x:g}")
        axes.legend()


def _draw_sample_grid(samples: Sequence[Sample], augmentation: Augmentation, seed: int) -> np.ndarray:
    """Draw one image from each of the first batches."""
    blocks, tiles = BatchBlockDataset(ImageCache(samples), augmentation, seed, get_cpu_count()), list[np.ndarray]()
    batches = chain.from_iterable(blocks[block_index] for block_index in count())
    for images, annotations in islice(batches, GRID_COLUMN_COUNT * GRID_ROW_COUNT):
        targets, image_index, scale = build_targets(annotations), len(tiles) % len(images), TILE_SIZE / images.shape[1]
        tile = cv2.resize(images[image_index].numpy(), (TILE_SIZE, TILE_SIZE))
        for color, mask in ((IGNORED_COLOR, targets.ignore), (FACE_COLOR, ~targets.ignore)):
            faces = targets[mask & (targets.image_indices == image_index)]
            detections = Detections(faces.boxes.numpy(), faces.confidence.numpy(), faces.landmarks.numpy())
            draw_outlines(tile, detections.scale_and_translate((scale, scale)), color)
        tiles.append(cv2.copyMakeBorder(tile, 2, 2, 2, 2, cv2.BORDER_CONSTANT, value=(255, 255, 255)))
    return np.vstack([np.hstack(tiles[row::GRID_ROW_COUNT]) for row in range(GRID_ROW_COUNT)])
