"""Benchmarks, their prediction files and their plots."""

from facetrain.core.exports import export_lazily

__getattr__ = export_lazily(
    __name__,
    {
        "CmuMitBenchmark": "benchmarks.cmu_mit",
        "CocoBenchmark": "benchmarks.coco",
        "WiderBenchmark": "benchmarks.wider",
    },
)
