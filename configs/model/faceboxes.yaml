# @package _global_
defaults:
  - override /backbone: faceboxes
  - override /augment: wide_windows

model:
  head:
    _target_: facetrain.models.SSDHead
  priors:
    strides: [32, 64, 128]
    sizes: [[32, 64, 128], [256], [512]]
    densities: [[4, 2, 1], [1], [1]]

inference:
  largest_face: 384
