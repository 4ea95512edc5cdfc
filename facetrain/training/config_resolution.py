"""From a user's overrides to a run's config: the values that `from_run`, `init` and the data imply."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from facetrain.configuration.compose import (
    CONFIG_DIRECTORY,
    Config,
    compose_config,
    get_override_key,
    iterate_nodes,
    parse_path,
)
from facetrain.configuration.schema import TrainConfig
from facetrain.core.boxes import compute_box_areas
from facetrain.core.errors import FacetrainError
from facetrain.core.sample import Sample
from facetrain.loading import find_checkpoint
from facetrain.models.checkpoints import load_weights
from facetrain.storage.model_zoo import resolve_model_name
from facetrain.storage.run_directory import RunDirectory
from facetrain.training.inheritance import inherit_run_config, inherit_sections, is_section_override
from facetrain.training.splits import DatasetSplits

MAX_CLUSTERED_FACE_COUNT = 20_000
RETENTION_WEIGHT = 5.0
NEW_CLASSES_ROI_LR_FACTOR = 8
SMALL_FACE_SIZE, SUFFICIENT_SMALL_FACE_COUNT = 32, 10_000

AnchorSizes = list[list[float]]  # by level


def resolve_config(overrides: Sequence[str], config_dirs: Sequence[Path] = ()) -> Config:
    """As `compose_config`, but `from_run=` supplies a whole stored config, and `init=` its model and landmarks."""
    values = {get_override_key(override): override.partition("=")[2] for override in overrides}
    if values.get("from_run", "") not in ("", "null"):
        return inherit_run_config(RunDirectory(parse_path(values["from_run"])), overrides, config_dirs)
    general_overrides = [override for override in overrides if not is_section_override(override)]
    config = compose_config(general_overrides, config_dirs)
    if not ((init := config["init"]) and resolve_model_name(Path(init)).exists()):  # the run reports a missing file
        return config if general_overrides == list(overrides) else compose_config(overrides, config_dirs)
    checkpoint_path = find_checkpoint(init)
    initial = load_weights(checkpoint_path)
    directories = CONFIG_DIRECTORY, *config_dirs
    is_known = any(initial.model == path.stem for directory in directories for path in directory.glob("model/*.yaml"))
    model = [f"model={initial.model}"] if is_known else []
    landmarks = ["landmarks=true"] if initial.network.has_landmarks else []
    selects_model = "model" in values or "experiment" in values
    implied_overrides = landmarks if selects_model else [*model, *landmarks]
    requested = compose_config([*implied_overrides, *general_overrides], config_dirs)
    if initial.config and (requested["name"] == initial.model or not selects_model):
        default = compose_config([*model, f"landmarks={initial.network.has_landmarks}"], config_dirs)
        config = inherit_sections(requested, default, initial, checkpoint_path, overrides)
        sets_learning_rate = values.keys() & {"experiment", "init_rate", "optim.optimizer.lr", "optim.roi_lr_scale"}
        adds_classes = config["data"].get("multi_class") and not initial.spec.class_names
        if adds_classes and not sets_learning_rate and "roi_lr_scale" in config["optim"]:
            # The second stage has to learn new features, which is too slow at the fine-tuning rate.
            config["optim"]["roi_lr_scale"] *= NEW_CLASSES_ROI_LR_FACTOR
        return config | {"name": initial.model or config["name"], "cluster_anchors": False}
    config = compose_config([*implied_overrides, *overrides], config_dirs)
    if config["cluster_anchors"]:
        _get_priors(config["model"])["sizes"] = [[size for *_, size in cell] for cell in initial.network.priors.cells]
    return config | {"cluster_anchors": False}


def resolve_auto_values(config: TrainConfig, data: DatasetSplits) -> TrainConfig:
    """Return `config` with the values that depend on the data."""
    needs_retention = config.retention == "auto" and _needs_retention(config, data.train)
    return _set_auto_values(
        config,
        anchor_sizes=cluster_anchors(config, data.train) if config.cluster_anchors else None,
        retention=RETENTION_WEIGHT if needs_retention else 0.0,
        landmarks=data.has_landmarks,
        class_names=data.class_names,
    )


def copy_auto_values(config: TrainConfig, stored: TrainConfig) -> TrainConfig:
    """As `resolve_auto_values`, with the values of a stored config."""
    anchor_sizes = _get_priors(stored.model).get("sizes")
    return _set_auto_values(config, anchor_sizes, stored.retention, stored.landmarks, stored.class_names)


def _set_auto_values(
    config: TrainConfig,
    anchor_sizes: AnchorSizes | None,
    retention: float | str,
    landmarks: bool | str,
    class_names: Sequence[str],
) -> TrainConfig:
    """The first three values apply only where `config` leaves them open."""
    config = config.model_copy(deep=True)
    if config.cluster_anchors:
        _get_priors(config.model)["sizes"] = anchor_sizes
    for node in iterate_nodes(config.model):
        if node.get("landmarks") == "auto":
            node["landmarks"] = landmarks
    if config.model and (class_names or "class_count" in config.model):
        config.model["class_count"] = len(class_names) or 1
    return config.model_copy(
        update={
            "cluster_anchors": False,
            "retention": retention if config.retention == "auto" else config.retention,
            "landmarks": landmarks if config.landmarks == "auto" else config.landmarks,
            "class_names": list(class_names),
        }
    )


def _get_priors(model: Config | None) -> Config:
    return (model or {}).get("priors") or {}


def _needs_retention(config: TrainConfig, samples: Sequence[Sample]) -> bool:
    """Whether a run has initial weights, and neither a teacher nor enough small faces to preserve their recall."""
    if not config.init or config.teacher:
        return False
    return int(np.count_nonzero(_compute_face_sizes(samples) < SMALL_FACE_SIZE)) < SUFFICIENT_SMALL_FACE_COUNT


def _compute_face_sizes(samples: Sequence[Sample]) -> np.ndarray:
    return np.sqrt(compute_box_areas(np.concatenate([sample.boxes[~sample.ignore] for sample in samples])))


def cluster_anchors(config: TrainConfig, samples: Sequence[Sample]) -> AnchorSizes:
    """Return the k-means centers of the face sizes, as many on each level as the config has anchors.

    The IoU of two concentric squares depends only on their size ratio, so log sizes are clustered. Sizes are first
    clipped to the range that the model detects in one pass.
    """
    from sklearn.cluster import KMeans

    priors = _get_priors(config.model)
    if not (counts := [len(level) for level in priors.get("sizes") or ()]):
        raise FacetrainError("this model has no anchors to cluster; set cluster_anchors=false")
    sizes = _compute_face_sizes(samples).clip(priors["strides"][0] / 2, config.inference["largest_face"])
    sizes = sizes[:: len(sizes) // MAX_CLUSTERED_FACE_COUNT + 1]
    if len(np.unique(sizes)) < sum(counts):
        raise FacetrainError(f"the faces have too few sizes for {sum(counts)} anchors; set cluster_anchors=false")
    centers = KMeans(sum(counts), n_init=3, random_state=0).fit(np.log(sizes, dtype=float)[:, None]).cluster_centers_
    return [level.tolist() for level in np.split(np.exp(np.sort(centers[:, 0])).round(1), np.cumsum(counts)[:-1])]
