# @package _global_
defaults:
  - blazeface
  - override /backbone: blazenet_nas_v2
