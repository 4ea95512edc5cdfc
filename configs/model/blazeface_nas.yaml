# @package _global_
defaults:
  - blazeface
  - override /backbone: blazenet_nas
