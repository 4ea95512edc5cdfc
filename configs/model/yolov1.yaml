# @package _global_
# A 7 x 7 grid with two boxes per cell and a fully connected head, at half the paper's input size of 448.
defaults:
  - override /backbone: darknet
  - override /augment: grid_windows
  - override /assigner: grid_cell
  - override /class_loss: squared_confidence
  - override /box_loss: squared_offsets
  - override /optim: muon_slow_head

model:
  _target_: facetrain.models.GridDetector
  grid_size: 7
  backbone:
    widths: [8, 16, 32, 48, 48]
    depths: [1, 1, 1, 1, 1]
  head:
    _target_: facetrain.models.GridHead
    width: 384
  priors:
    strides: [32]
    sizes: [[1, 1]]  # one entry for each box of a cell
  coder:
    _target_: facetrain.models.GridCoder
    _partial_: true

inference:
  suppression: nms
  largest_face: 4096  # the whole image is resized, so one pass covers every size

optim:
  head_lr_scale: 0.015  # the hidden layer has 2,352 inputs; at 0.08 the loss does not fall for 2,000 steps
