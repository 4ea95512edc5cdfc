# @package _global_
defaults:
  - override /backbone: yunet
  - override /augment: medium_windows
  - override /assigner: simota
  - override /class_loss: objectness

model:
  neck:
    _target_: facetrain.models.TinyFPN
    _partial_: true
    width: 64
  head:
    _target_: facetrain.models.YuNetHead
    depth: 1
  priors:
    strides: [8, 16, 32]
  coder:
    center_unit: 1.0
    size_unit: 1.0
