# @package _global_
# Kestrel on MobileNetV4 (Qin et al., 2024). Training it needs the `timm` extra.
defaults:
  - kestrel
  - _self_
  - override /backbone: timm

model:
  backbone:
    name: mobilenetv4_conv_small.e2400_r224_in1k
    strides: [8, 16, 32]
  neck:
    width: 64

optim:
  optimizer:
    lr: 0.01
  backbone_lr_scale: 0.25
  roi_lr_scale: 1.2

init_rate: 0.15
