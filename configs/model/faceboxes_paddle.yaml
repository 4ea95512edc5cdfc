# @package _global_
# The network behind PaddleDetection's "FaceBoxes" figures: its stem stops at stride 8, where the paper's goes on to 32.
defaults:
  - override /backbone: faceboxes_paddle

model:
  head:
    _target_: facetrain.models.SSDHead
  priors:
    strides: [8, 16, 32]
    sizes: [[32, 64, 128], [256], [512]]
    densities: [[4, 2, 1], [1], [1]]
