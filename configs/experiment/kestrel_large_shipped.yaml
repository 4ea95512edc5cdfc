# @package _global_
# The bundled kestrel_large. It downloads the backbone's ImageNet weights, and starts from kestrel's second stage.
defaults:
  - kestrel_shipped
  - _self_
  - override /model: kestrel_large

steps: 26783

inference:
  padding: constant

init_modules:
  roi_head: kestrel

model:
  backbone:
    pretrained: true
  proposal_selector:
    score_threshold: 0.07
    proposals_per_megapixel: 180

augment:
  batches:
    - {side: 384, images: 4, tiles: [2, 3, 2, 4]}
  face_count_exponent: 0.3
  rotation_probability: 0.2
  sideways_probability: 0.05
  crop:
    max_zoom: 2.0
    truncation_probability: 0.06
  colour:
    ToGray: {p: 0.1}

class_loss:
  background_weight: 2.0

optim:
  roi_lr_scale: 0.25
  frozen_modules: [backbone.body.conv_stem, backbone.body.bn1]  # their gradients take a quarter of a step
  frozen_norm_fraction: 0.15
