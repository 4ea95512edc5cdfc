# @package _global_
defaults:
  - blazeface
  - _self_
  - override /backbone: blazenet_depthwise

model:
  neck:
    _target_: facetrain.models.FPNSSH
    _partial_: true
    width: 48
