# @package _global_
# A long recipe for kestrel's first stage, for use with teacher=.
defaults:
  - override /model: kestrel_lite

landmarks: true

augment:
  batches:
    - {side: 384, images: 6, tiles: [2, 3, 4, 4, 6, 3]}
  max_face: 192
  rotation_probability: 0.5
  crop:
    min_face_ratio: 0.1
    close_up_probability: 0.2
  colour:
    RandomGamma: {gamma_limit: [70, 140], p: 0.3}
    RGBShift: {r_shift_limit: 20, g_shift_limit: 12, b_shift_limit: 20, p: 0.3}
    ToGray: {p: 0.08}

objective:
  landmark_loss:
    weight: 0.6

distillation:
  features: 3.0

optim:
  optimizer:
    weight_decay: 0.03
  schedule:
    constant_fraction: 0.2

validation:
  share: 0.015
