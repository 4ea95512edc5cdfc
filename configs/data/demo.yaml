# @package _global_
data:
  _target_: facetrain.datasets.Demo
  root: null
  download: true

benchmark:
  _target_: facetrain.evaluation.WiderBenchmark
