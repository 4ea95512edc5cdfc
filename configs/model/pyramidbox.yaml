# @package _global_
# PyramidBox's parts at a size that trains without ImageNet. experiment=pyramidbox_paper has VGG16 and the full widths.
defaults:
  - override /backbone: torchvision
  - override /augment: wide_windows

model:
  neck:
    _target_: facetrain.models.PyramidBoxNeck
    _partial_: true
    width: 32
  head:
    _target_: facetrain.models.SSDHead
    max_in_out: true
    head_anchors: true
  priors:
    strides: [4, 8, 16, 32, 64, 128]
    sizes: [[16], [32], [64], [128], [256], [512]]

objective:
  head_weight: 1.0
