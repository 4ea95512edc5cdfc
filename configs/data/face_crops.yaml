# @package _global_
data:
  _target_: facetrain.datasets.FaceCrops
  root: null
  download: false

benchmark:
  _target_: facetrain.evaluation.CmuMitBenchmark
