# @package _global_
data:
  _target_: facetrain.datasets.WiderWithLandmarks
  root: null
  download: true
  landmarks: ${landmarks}

benchmark:
  _target_: facetrain.evaluation.WiderBenchmark
