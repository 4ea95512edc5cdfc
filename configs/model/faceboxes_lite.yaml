# @package _global_
defaults:
  - override /backbone: faceboxes_lite

model:
  head:
    _target_: facetrain.models.SSDHead
  priors:
    strides: [8, 16]
    sizes: [[16, 32, 64], [96, 128]]
    densities: [[2, 1, 1], [1, 1]]
