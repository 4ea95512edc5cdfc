# @package _global_
# A late round of the bundled kestrel: sideways, truncated and grayscale faces as well.
defaults:
  - kestrel_shipped
  - _self_

augment:
  batches:
    - {side: 384, images: 8, tiles: [2, 3, 3, 4]}
  face_count_exponent: 0.18
  rotation_probability: 0.3
  sideways_probability: 0.08
  crop:
    truncation_probability: 0.08
  colour:
    ToGray: {p: 0.12}

optim:
  roi_lr_scale: 1.5
  frozen_norm_fraction: 0
