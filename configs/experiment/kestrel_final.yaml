# @package _global_
# A last round for a trained kestrel, given as init=: large batches of whole crops, and a learning rate that decays to
# zero. It is sized for a GPU; docs/kestrel.md has the overrides for a CPU.
defaults:
  - override /model: kestrel

steps: 13340
init_rate: 1.0

model:
  proposal_selector:
    proposals_per_megapixel: 208

augment:
  batches:
    - {side: 320, images: 96}
  crops_per_image: 2
  face_count_exponent: 0.3
  max_rotation_degrees: 30
  rotation_probability: 0.2
  sideways_probability: 0.1
  min_face: 6.5
  max_face: 208
  crop:
    min_face_size: 10
    min_face_ratio: 0.0
    max_face_ratio: 0.62
    max_zoom: 2.0
    background_probability: 0.08
    native_scale_probability: 0.2
    close_up_probability: 0.03
    min_close_up_size: 220
    truncation_probability: 0.12
  colour:
    ToGray: {p: 0.07}

assigner:
  min_positives: 2

class_loss:
  background_weight: 2.0

objective:
  roi_loss:
    box_weight: 0.7
    landmark_weight: 3.0

optim:
  optimizer:
    lr: 0.0035
    weight_decay: 0.03
  schedule:
    constant_fraction: 0.0
  backbone_lr_scale: 1.0
  head_lr_scale: 0.5
  head_bias_lr_scale: 0.5
  roi_lr_scale: 1.0
  frozen_norm_fraction: 0
