# @package _global_
data:
  _target_: facetrain.datasets.OpenImages
  root: null
  classes: null  # the classes that are faces, as in [mask,no_mask]. Default: Human face if present, else all
  multi_class: false  # true: classify each face by the classes of the labels
  label_orientation: null  # displayed or stored: whether boxes were drawn after or before the EXIF rotation
  download: false

benchmark:
  _target_: facetrain.evaluation.CocoBenchmark
