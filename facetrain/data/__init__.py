"""Training batches."""

from facetrain.core.exports import export_lazily

__getattr__ = export_lazily(
    __name__,
    {
        "DataAnchor": "cpu.crop_samplers",
        "Expand": "cpu.crop_samplers",
        "FaceWindow": "cpu.crop_samplers",
        "OneOf": "cpu.crop_samplers",
        "ScaledSquare": "cpu.crop_samplers",
        "SquareCrop": "cpu.crop_samplers",
        "Augmentation": "cpu.pipeline",
    },
)
