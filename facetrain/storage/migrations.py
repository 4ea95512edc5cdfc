"""Upgrades stored configs and checkpoints to the current `CONFIG_VERSION`.

Version 1 is what releases up to 0.3.1 stored; it has no version key. To rename a stored name, raise `CONFIG_VERSION`,
add a step here, and add a fixture to `tests/compatibility`. Migrations run before any `_target_` is checked.
"""

from typing import Any

from facetrain.core.errors import FacetrainError
from facetrain.storage.model_spec import METADATA_KEY

CONFIG_VERSION = 2
VERSION_KEY = "config_version"

# Version 1 to 2. Targets are relative to `facetrain.`; arguments are listed by the new target.
_TARGETS = {
    "augment.crops.DataAnchor": "data.DataAnchor",
    "augment.crops.Expand": "data.Expand",
    "augment.crops.FaceWindow": "data.FaceWindow",
    "augment.crops.OneOf": "data.OneOf",
    "augment.crops.ScaledSquare": "data.ScaledSquare",
    "augment.crops.SquareCrop": "data.SquareCrop",
    "augment.pipeline.Augmentation": "data.Augmentation",
    "cascades.base.Scales": "inference.PyramidScales",
    "datasets.coco.Coco": "datasets.Coco",
    "datasets.cvat.Cvat": "datasets.Cvat",
    "datasets.demo.Demo": "datasets.Demo",
    "datasets.face_crops.FaceCrops": "datasets.FaceCrops",
    "datasets.retinaface.RetinaFace": "datasets.RetinaFace",
    "datasets.retinaface.WiderWithLandmarks": "datasets.WiderWithLandmarks",
    "datasets.voc.Voc": "datasets.Voc",
    "datasets.yolo.Yolo": "datasets.Yolo",
    "evaluation.cmu_mit.CmuMitBenchmark": "evaluation.CmuMitBenchmark",
    "evaluation.coco.CocoBenchmark": "evaluation.CocoBenchmark",
    "evaluation.wider.WiderBenchmark": "evaluation.WiderBenchmark",
    "models.backbones.blazenet.BlazeNet": "models.BlazeNet",
    "models.backbones.darknet.Darknet": "models.Darknet",
    "models.backbones.faceboxes.FaceBoxesNet": "models.FaceBoxesNet",
    "models.backbones.kestrel.KestrelNet": "models.KestrelNet",
    "models.backbones.libraries.TimmBackbone": "models.TimmBackbone",
    "models.backbones.libraries.TorchvisionBackbone": "models.TorchvisionBackbone",
    "models.backbones.yunet.YuNetBackbone": "models.YuNetBackbone",
    "models.coders.BoxCoder": "models.BoxCoder",
    "models.coders.CellCoder": "models.CellCoder",
    "models.dense.DenseDetector": "models.DenseDetector",
    "models.heads.PointHead": "models.PointHead",
    "models.heads.RetinaHead": "models.RetinaHead",
    "models.heads.SSDHead": "models.SSDHead",
    "models.heads.YuNetHead": "models.YuNetHead",
    "models.necks.pyramidbox.PyramidBoxNeck": "models.PyramidBoxNeck",
    "models.necks.pyramids.FPNSSH": "models.FPNSSH",
    "models.necks.pyramids.PlainFPN": "models.PlainFPN",
    "models.necks.pyramids.TinyFPN": "models.TinyFPN",
    "models.priors.Priors": "models.PriorGenerator",
    "models.second_pass.SecondPass": "models.DownscaledPass",
    "models.two_stage.TwoStageDetector": "models.TwoStageDetector",
    "objectives.atss.ATSS": "objectives.ATSS",
    "objectives.classification.Focal": "objectives.Focal",
    "objectives.classification.MinedSoftmax": "objectives.MinedSoftmax",
    "objectives.classification.Objectness": "objectives.Objectness",
    "objectives.classification.QualityFocal": "objectives.QualityFocal",
    "objectives.hambox.HAMBox": "objectives.HAMBox",
    "objectives.matching.IoUMatcher": "objectives.IoUMatcher",
    "objectives.objective.Objective": "objectives.Objective",
    "objectives.refinement.Refinement": "objectives.RoILoss",
    "objectives.regression.DIoU": "objectives.DIoU",
    "objectives.regression.EIoU": "objectives.EIoU",
    "objectives.regression.LandmarkLoss": "objectives.LandmarkLoss",
    "objectives.regression.SmoothL1": "objectives.SmoothL1",
    "objectives.simota.SimOTA": "objectives.SimOTA",
    "objectives.two_stage.TwoStageObjective": "objectives.Objective",
    "training.cascades.hog_svm.HogSvm": "training.HogSvm",
    "training.cascades.mtcnn.MtcnnStages": "training.MtcnnStages",
    "training.cascades.viola_jones.ViolaJones": "training.ViolaJones",
    "training.descent.Descent": "training.NetworkProcedure",
    "training.optimizers.Muon": "training.Muon",
    "training.optimizers.RMSProp": "training.RMSProp",
    "training.schedules.LinearDecay": "training.LinearDecay",
    "training.schedules.StepDecay": "training.StepDecay",
}
_ARGUMENTS = {
    "data.FaceWindow": {
        "smallest": "min_face_size",
        "least": "min_face_ratio",
        "largest": "max_face_ratio",
        "native": "native_scale_probability",
        "close": "close_up_probability",
        "close_from": "min_close_up_size",
        "background": "background_probability",
        "stretch": "max_aspect_ratio",
    },
    "data.DataAnchor": {"visible": "min_visible_fraction"},
    "data.SquareCrop": {"smallest": "min_size_ratio"},
    "data.Expand": {"most": "max_ratio", "p": "probability"},
    "data.Augmentation": {
        "crowding": "face_count_exponent",
        "roll": "max_rotation_degrees",
        "roll_share": "rotation_probability",
        "mirror": "flip_probability",
    },
    "inference.PyramidScales": {"smallest": "min_face_size"},
    "models.DownscaledPass": {"least": "min_face_size", "shrink": "downscale_factor"},
    "models.PointHead": {"growth": "initial_log_scale"},
    "models.BoxCoder": {"centre_unit": "center_unit"},
    "models.CellCoder": {"centre_unit": "center_unit"},
    "objectives.ATSS": {"nearest": "candidates_per_level"},
    "objectives.HAMBox": {"good": "compensation_iou_threshold", "ambiguous": "ignore_iou_threshold"},
    "objectives.IoUMatcher": {"most": "max_positives", "ignore_from": "ignore_iou_threshold"},
    "objectives.Objective": {"refinement": "roi_loss"},
    "objectives.SimOTA": {"top": "top_k", "least": "min_positives"},
    "objectives.QualityFocal": {"background": "background_weight"},
    "training.LinearDecay": {"hold": "constant_fraction"},
    "training.StepDecay": {"drops": "milestones"},
    "training.MtcnnStages": {"passes": "stage_thresholds", "hardest": "hard_example_fraction"},
    "training.HogSvm": {"cost": "svm_c"},
    "training.ViolaJones": {"first": "initial_stump_count", "most": "max_stump_count"},
}
_OPTIM_KEYS = {
    "averaging": "ema_decay",
    "backbone_rate": "backbone_lr_scale",
    "head_rate": "head_lr_scale",
    "head_bias_rate": "head_bias_lr_scale",
    "refiner_rate": "roi_lr_scale",
}
_PARAMETER_GROUP_KEYS = {"rate": "lr_scale", "hidden": "use_muon"}
_CALLBACK_KEYS = {"Checks": "validation", "Progress": "progress"}
_NETWORK_PREFIXES = {"averaged": "ema_network", "mimic": "feature_loss"}
_STATE_PREFIXES = {
    "gain": "inverse_std",
    "refiner.by_size": "roi_head.size_embedding",
    "refiner.body.": "roi_head.body.",
    "refiner.head.": "roi_head.predictors.",
    "roi_heads.box_head.": "roi_head.",
    "roi_heads.box_predictor.cls_score.": "roi_head.classifier.",
    "roi_heads.box_predictor.bbox_pred.": "roi_head.regressor.",
}


def migrate_run_config(config: dict[str, Any], source: object) -> dict[str, Any]:
    """Return a run's config at `CONFIG_VERSION`. Added keys have values with which the run continues unchanged."""
    if _is_current(config, source):
        return config
    defaults = {
        "teacher": None,
        "unlabelled": None,
        "distillation": {"scores": 0.0, "boxes": 0.0, "features": 0.0},
        "mix": {},
        "init_rate": 1.0,
        "hold_out": False,
        "train_share": 1.0,
        "cluster_anchors": False,
        "retention": 0.0,
        "procedure": {"_target_": "facetrain.training.descent.Descent"},
    }
    had_faster_rcnn_head = "pooled" in (config.get("model") or {})
    config = _migrate_node(defaults | config)
    for node in (config["data"], *(entry["data"] for entry in config["mix"].values())):
        if "classes" in node and node["_target_"].startswith("facetrain.datasets."):
            node.setdefault("label_orientation", None)
            node.setdefault("multi_class", False)
    if config.get("optim"):
        config["optim"] = _rename_keys(config["optim"], _OPTIM_KEYS)
        if "roi_lr_scale" in config["optim"] and had_faster_rcnn_head:
            config["optim"]["roi_lr_scale"] = 1.0  # it applied to kestrel's second stage only
    return config | {"loader": {"cache_gb": 0} | config["loader"], VERSION_KEY: CONFIG_VERSION}


def migrate_checkpoint(checkpoint: dict[str, Any], source: object) -> dict[str, Any]:
    """Return `checkpoint` at `CONFIG_VERSION`; a third party's file is returned unchanged."""
    if METADATA_KEY not in checkpoint or _is_current(checkpoint[METADATA_KEY], source):
        return checkpoint
    migrated = checkpoint | {
        METADATA_KEY: _migrate_node(checkpoint[METADATA_KEY]) | {VERSION_KEY: CONFIG_VERSION},
        "state_dict": {_migrate_state_key(key): tensor for key, tensor in checkpoint["state_dict"].items()},
    }
    if "callbacks" in checkpoint:
        migrated["callbacks"] = _rename_keys(checkpoint["callbacks"], _CALLBACK_KEYS)
    for state in checkpoint.get("optimizer_states", ()):
        state["param_groups"] = [_rename_keys(group, _PARAMETER_GROUP_KEYS) for group in state["param_groups"]]
    return migrated


def _is_current(record: dict[str, Any], source: object) -> bool:
    version = record.get(VERSION_KEY, 1)
    if version > CONFIG_VERSION:
        raise FacetrainError(f"{source} has {VERSION_KEY} {version}, newer than {CONFIG_VERSION}; upgrade facetrain")
    return version == CONFIG_VERSION


def _migrate_node(node: Any) -> Any:
    if isinstance(node, list | tuple):
        return [_migrate_node(child) for child in node]
    if not isinstance(node, dict):
        return node
    node = {key: _migrate_node(child) for key, child in node.items()}
    old_target = str(node.get("_target_")).removeprefix("facetrain.")
    if not (target := _TARGETS.get(old_target)):
        return node
    node = _rename_keys(node, _ARGUMENTS.get(target, {})) | {"_target_": f"facetrain.{target}"}
    if old_target == "objectives.two_stage.TwoStageObjective":
        return node | {"roi_loss": {"_target_": "facetrain.objectives.FastRCNNLoss"}}
    return _migrate_model(node) if target in ("models.DenseDetector", "models.TwoStageDetector") else node


def _migrate_model(model: dict[str, Any]) -> dict[str, Any]:
    """Split kestrel's `refiner`, or Faster R-CNN's three arguments, into the parts of a `TwoStageDetector`."""

    def build_part(name: str, source: dict[str, Any], new_keys: dict[str, str], **fields: Any) -> dict[str, Any]:
        arguments = {new_key: source.pop(key) for key, new_key in new_keys.items() if key in source}
        return {"_target_": f"facetrain.models.{name}", **fields, **arguments}

    if refiner := model.pop("refiner", None):
        selector_keys = {"least": "score_threshold", "studied": "proposals_per_megapixel"}
        extractor_keys = {"context": "crop_scale", "crop_size": "crop_size", "min_face_size": "min_face_size"}
        model |= {
            "_target_": "facetrain.models.TwoStageDetector",
            "average_logits": True,
            "proposal_selector": build_part("ThresholdSelector", refiner, selector_keys),
            "roi_extractor": build_part("CropExtractor", refiner, extractor_keys, _partial_=True),
            "roi_head": build_part("CropHead", refiner, {"widths": "widths", "landmarks": "landmarks"}, _partial_=True),
        }
    elif "pooled" in model:
        model |= {
            "proposal_selector": build_part("TopKSelector", model, {"sampled": "proposals_per_image"}),
            "roi_extractor": build_part("RoIAlign", model, {"pooled": "roi_size"}, _partial_=True),
            "roi_head": build_part("MLPHead", model, {"width": "width"}, _partial_=True),
        }
    return model | {"class_count": 1}


def _migrate_state_key(key: str) -> str:
    network, _, name = key.partition(".")
    prefix = next((prefix for prefix in _STATE_PREFIXES if name.startswith(prefix)), "")
    return f"{_NETWORK_PREFIXES.get(network, network)}.{_STATE_PREFIXES.get(prefix, '')}{name.removeprefix(prefix)}"


def _rename_keys(node: dict[str, Any], new_keys: dict[str, str]) -> dict[str, Any]:
    return {new_keys.get(key, key): value for key, value in node.items()}
