# @package _global_
# One level and five anchors from the data, on a narrow Darknet. experiment=yolov2_paper has Darknet-19, at stride 32.
defaults:
  - override /backbone: darknet
  - override /augment: medium_windows

cluster_anchors: true

model:
  head:
    _target_: facetrain.models.PointHead
    initial_log_scale: 0.0
  priors:
    strides: [16]
    sizes: [[10, 16, 28, 52, 120]]
