# @package _global_
# A pyramid, a shared head and focal loss, at a size that trains without ImageNet. experiment=retinanet_paper has ResNet-50.
defaults:
  - override /backbone: kestrel
  - override /augment: medium_windows
  - override /class_loss: focal

model:
  neck:
    _target_: facetrain.models.PlainFPN
    _partial_: true
    width: 32
  head:
    _target_: facetrain.models.RetinaHead
    depth: 1
  priors:
    strides: [8, 16, 32]
    sizes: [[16, 20, 25], [32, 45, 64], [90, 128, 180]]

box_loss:
  weight: 1.0
