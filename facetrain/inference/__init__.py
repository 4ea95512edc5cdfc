"""Running a trained network on images, without torch."""

from facetrain.core.exports import export_lazily

__getattr__ = export_lazily(
    __name__,
    {
        "PyramidScales": "cascades.base",
    },
)
