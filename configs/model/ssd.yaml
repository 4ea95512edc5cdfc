# @package _global_
# SSD's plain stack of levels, on a backbone that trains without ImageNet. experiment=ssd_paper has VGG16.
defaults:
  - override /backbone: kestrel_four
  - override /augment: medium_windows

model:
  head:
    _target_: facetrain.models.SSDHead
  priors:
    strides: [8, 16, 32, 64]
    sizes: [[16, 24], [32, 48], [64, 96], [128, 192]]
