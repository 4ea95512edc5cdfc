# @package _global_
data:
  _target_: facetrain.datasets.RetinaFace
  root: null
  download: true

benchmark:
  _target_: facetrain.evaluation.WiderBenchmark

landmarks: true
