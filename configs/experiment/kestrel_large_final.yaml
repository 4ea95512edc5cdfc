# @package _global_
# kestrel_final for a trained kestrel_large.
defaults:
  - kestrel_final
  - _self_
  - override /model: kestrel_large

inference:
  padding: constant

optim:
  optimizer:
    lr: 0.0021
