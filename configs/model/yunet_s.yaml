# @package _global_
defaults:
  - yunet
  - _self_
  - override /backbone: yunet_s

model:
  head:
    depth: 0
