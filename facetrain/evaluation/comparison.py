"""Grouping scored runs by config, and comparing each group with the first."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

import numpy as np

from facetrain.core.errors import FacetrainError
from facetrain.core.parsing import read_json
from facetrain.evaluation.benchmarks.coco import name_class_metric
from facetrain.evaluation.metrics.bootstrap import Matches, read_matches
from facetrain.evaluation.metrics.intervals import compute_difference_interval
from facetrain.evaluation.reporting.run_comparison import Comparison, ComparisonRow, Difference
from facetrain.storage.run_directory import RunDirectory

PROTOCOL_KEYS = ("size", "scales", "score_threshold")  # settings of the evaluation that change an AP
INFERENCE_KEYS = ("suppression", "suppression_iou")
PER_RUN_CONFIG_KEYS = ("seed", "run_dir", "from_run", "loader", "logger")
SEED_IN_NAME = re.compile(r"[,_-]?seed[=_-]?\d+")
JOB_INDEX = re.compile(r"^\d+(_|$)")  # the start of a directory name in a sweep


@dataclass(frozen=True)
class ScoredRun:
    """The results in a run directory, or in an output directory of `eval`."""

    directory: Path
    record: dict[str, Any]  # metrics.json
    config: dict[str, Any]  # of the run that trained the weights; empty if unknown
    image_digest: str | None
    matches: dict[str, Matches]

    @property
    def metrics(self) -> dict[str, float]:
        metrics = {name: value for name, value in self.record.items() if isinstance(value, float)}
        metrics.pop("recall_threshold", None)
        return metrics | {name_class_metric(name): ap for name, ap in self.record.get("ap50_by_class", {}).items()}

    @property
    def settings(self) -> list[object]:
        """Everything that must be equal in the runs of a group."""
        protocol = self.record["protocol"]
        config = {key: value for key, value in self.config.items() if key not in PER_RUN_CONFIG_KEYS}
        return [config, Path(protocol.get("weights", "")).name, *map(protocol.get, PROTOCOL_KEYS + INFERENCE_KEYS)]


def find_scored_directories(paths: Sequence[Path]) -> list[Path]:
    """Return each of `paths` that has metrics, and the scored subdirectories of each other, such as a sweep."""
    directories = []
    for path in paths:
        candidates = [path] if RunDirectory(path).is_finished else sorted(path.glob("*/"), key=_get_sort_key)
        if not (scored := [directory for directory in candidates if RunDirectory(directory).is_finished]):
            raise FacetrainError(
                f"{path} holds no {RunDirectory.metrics}; name finished runs, or output directories of `facetrain eval`"
            )
        directories += scored
    return directories


def compare_directories(directories: Sequence[Path]) -> Comparison:
    runs, notes = list(map(_read_scored_run, directories)), []
    for run in runs:
        notes += _check_comparable(run, runs[0])
    groups = _group_by_seed(runs)
    deviations = list(map(_resample_group, groups)) if len(groups) > 1 else [{}]
    baseline_values, rows = _collect_metrics(groups[0]), list[ComparisonRow]()
    for group, group_deviations in zip(groups, deviations, strict=True):
        values, differences = _collect_metrics(group), {}
        for name in (name for name in group_deviations if name in deviations[0] and rows):
            image_deviations = group_deviations[name] - deviations[0][name]
            low, high = compute_difference_interval(baseline_values[name], values[name], image_deviations)
            is_significant = low * high > 0 and min(len(group), len(groups[0])) > 1
            differences[name] = Difference(
                fmean(values[name]) - fmean(baseline_values[name]), low, high, is_significant
            )
        steps = [run.record.get("training", {}).get("steps") for run in group]
        rows.append(
            ComparisonRow(
                _name_group(group, [row.name for row in rows]),
                [run.directory for run in group],
                round(fmean(steps)) if all(steps) else None,
                {name: fmean(series) for name, series in values.items()},
                {name: stdev(series) for name, series in values.items() if len(series) > 1},
                differences,
            )
        )
    return Comparison(runs[0].record["protocol"]["benchmark"], runs[0].record["images"], rows, notes)


def _get_sort_key(directory: Path) -> tuple[int, str]:
    index = directory.name.partition("_")[0]
    return int(index) if index.isdecimal() else 0, directory.name


def _read_scored_run(directory: Path) -> ScoredRun:
    run = RunDirectory(directory)
    record = read_json(run.metrics)
    if not (isinstance(record, dict) and "images" in record and "benchmark" in record.get("protocol", ())):
        raise FacetrainError(f"{run.metrics} was not written by facetrain; check the path")
    config = {}
    with suppress(FacetrainError, KeyError):  # the weights are not a run's, or that run is gone
        training_run = run if run.is_started else RunDirectory(Path(record["protocol"]["weights"]).parent)
        stored_config = training_run.read_config()
        config = stored_config if stored_config["seed"] == record["protocol"]["origin"]["seed"] else {}
    image_digest, matches = read_matches(run.matches) if run.matches.exists() else (None, {})
    return ScoredRun(directory, record, config, image_digest, matches)


def _check_comparable(run: ScoredRun, baseline: ScoredRun) -> list[str]:
    """Raise `FacetrainError` unless both were scored on the same labels. Return notes on other differences."""
    protocol, baseline_protocol = run.record["protocol"], baseline.record["protocol"]
    common_metrics = run.matches.keys() & baseline.matches.keys()
    if (
        (protocol["benchmark"], run.record["images"]) != (baseline_protocol["benchmark"], baseline.record["images"])
        or (common_metrics and run.image_digest != baseline.image_digest)
        or not all(np.array_equal(run.matches[k].face_counts, baseline.matches[k].face_counts) for k in common_metrics)
    ):
        raise FacetrainError(
            f"{run.directory} and {baseline.directory} were scored on different images or labels; "
            "evaluate both on the same data set and split"
        )
    notes = [
        f"{key} is {protocol[key]} in {run.directory}, and {baseline_protocol[key]} in {baseline.directory}."
        for key in PROTOCOL_KEYS
        if key in protocol and key in baseline_protocol and protocol[key] != baseline_protocol[key]
    ]
    if not run.matches and "dist_roc" not in run.record:
        notes.append(f"{run.directory} has no {RunDirectory.matches}, so no interval; evaluate it again.")
    return notes


def _group_by_seed(runs: Sequence[ScoredRun]) -> list[list[ScoredRun]]:
    """A repeated seed is not an independent sample, so it starts another group."""
    groups: list[list[ScoredRun]] = []
    for run in runs:
        for group in groups if run.config else ():
            if run.settings == group[0].settings and all(run.config["seed"] != other.config["seed"] for other in group):
                group.append(run)
                break
        else:
            groups.append([run])
    return groups


def _name_group(group: Sequence[ScoredRun], used_names: Sequence[str]) -> str:
    """Return the directory name without seed and job index if that identifies the group, else its first directory."""
    stems = (JOB_INDEX.sub("", SEED_IN_NAME.sub("", run.directory.name)).strip(",_-") for run in group)
    names = {(run.directory.parent / stem).as_posix() for run, stem in zip(group, stems, strict=True)}
    is_usable = len(group) > 1 and len(names) == 1 and names.isdisjoint([".", *used_names])
    return names.pop() if is_usable else group[0].directory.as_posix()


def _collect_metrics(group: Sequence[ScoredRun]) -> dict[str, list[float]]:
    """Return the values of each metric that all runs of `group` have."""
    metrics = [run.metrics for run in group]
    return {name: [each[name] for each in metrics] for name in metrics[0] if all(name in each for each in metrics)}


def _resample_group(group: Sequence[ScoredRun]) -> dict[str, np.ndarray]:
    """Return the bootstrap deviations of the mean of each AP that has matches in all runs of `group`."""
    names = [name for name in _collect_metrics(group) if all(name in run.matches for run in group)]
    return {name: np.mean([run.matches[name].resample_deviations() for run in group], axis=0) for name in names}
