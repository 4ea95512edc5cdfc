# @package _global_
# The base of every model that is not a single network. It removes the sections that only a network uses.
defaults:
  - _self_
  - override /augment: null
  - override /assigner: null
  - override /class_loss: null
  - override /box_loss: null
  - override /optim: null

model: null
objective: null

procedure:
  scales:
    _target_: facetrain.inference.PyramidScales

inference:
  suppression: nested
  largest_face: 512
