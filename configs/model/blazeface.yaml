# @package _global_
defaults:
  - override /backbone: blazenet
  - override /augment: mosaic_anchors
  - override /assigner: iou_top_16
  - override /optim: muon_slow_head

model:
  head:
    _target_: facetrain.models.SSDHead
  priors:
    strides: [8, 16]
    sizes: [[16, 24], [32, 48, 64, 80, 96, 128]]

init_rate: 0.07  # gives the fine-tuning learning rate of the other models
