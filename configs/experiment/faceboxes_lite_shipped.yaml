# @package _global_
# The bundled faceboxes_lite, with BlazeFace's recipe.
defaults:
  - override /model: faceboxes_lite
  - override /augment: mosaic_anchors
  - override /assigner: iou_top_16
  - override /optim: muon_slow_head

steps: 26950
