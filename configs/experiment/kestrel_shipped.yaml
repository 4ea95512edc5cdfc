# @package _global_
# A recipe for runs of an hour or more.
defaults:
  - kestrel_lite_taught
  - override /model: kestrel

model:
  proposal_selector:
    proposals_per_megapixel: 280

augment:
  batches:
    - {side: 384, images: 4, tiles: [2, 3, 3, 4]}
  face_count_exponent: 0.27
  crop:
    min_face_ratio: 0.06
    native_scale_probability: 0.15
    close_up_probability: 0.12

optim:
  optimizer:
    lr: 0.01
  roi_lr_scale: 1.0
