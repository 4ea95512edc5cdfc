# @package _global_
# The bundled faceboxes_paddle, with BlazeFace's mosaics and optimizer.
defaults:
  - override /model: faceboxes_paddle
  - override /augment: mosaic_anchors
  - override /optim: muon_slow_head

steps: 5000
