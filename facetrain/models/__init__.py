"""Face detection networks in torch, and their checkpoints."""

from facetrain.core.exports import export_lazily

__getattr__ = export_lazily(
    __name__,
    {
        "BlazeNet": "backbones.blazenet",
        "Darknet": "backbones.darknet",
        "FaceBoxesNet": "backbones.faceboxes",
        "KestrelNet": "backbones.kestrel",
        "TimmBackbone": "backbones.pretrained",
        "TorchvisionBackbone": "backbones.pretrained",
        "YuNetBackbone": "backbones.yunet",
        "BoxCoder": "coders",
        "CellCoder": "coders",
        "DenseDetector": "detectors.dense",
        "DownscaledPass": "detectors.downscaled_pass",
        "TwoStageDetector": "detectors.two_stage",
        "PointHead": "heads",
        "RetinaHead": "heads",
        "SSDHead": "heads",
        "YuNetHead": "heads",
        "FPNSSH": "necks.fpn",
        "PlainFPN": "necks.fpn",
        "TinyFPN": "necks.fpn",
        "PyramidBoxNeck": "necks.pyramidbox",
        "PriorGenerator": "priors",
        "CropExtractor": "roi.crops",
        "CropHead": "roi.heads",
        "MLPHead": "roi.heads",
        "RoIAlign": "roi.pooling",
        "ThresholdSelector": "roi.proposals",
        "TopKSelector": "roi.top_k",
    },
)
