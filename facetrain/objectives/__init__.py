"""Assigners, which match priors to faces, and losses."""

from facetrain.core.exports import export_lazily

__getattr__ = export_lazily(
    __name__,
    {
        "ATSS": "assigners.atss",
        "HAMBox": "assigners.hambox",
        "IoUMatcher": "assigners.max_iou",
        "SimOTA": "assigners.simota",
        "Focal": "classification",
        "MinedSoftmax": "classification",
        "Objectness": "classification",
        "QualityFocal": "classification",
        "Objective": "dense",
        "DIoU": "regression",
        "EIoU": "regression",
        "LandmarkLoss": "regression",
        "SmoothL1": "regression",
        "RoILoss": "roi",
        "FastRCNNLoss": "fast_rcnn",
        "RoIObjective": "fast_rcnn",
        "MaskRCNNLoss": "mask_rcnn",
        "RouterLoss": "rowley",
        "GridCellAssigner": "yolov1",
        "SquaredConfidenceError": "yolov1",
        "SquaredOffsetError": "yolov1",
    },
)
