# @package _global_
# The last round of scripts/ship_kestrel.py: larger tiles, which give medium faces their context, and more sideways faces.
defaults:
  - kestrel_robust
  - _self_

augment:
  batches:
    - {side: 384, images: 8, tiles: [1, 2, 2, 3, 1, 2, 3, 4]}
  sideways_probability: 0.14
  crop:
    max_zoom: 1.6
    min_face_ratio: 0.08
    truncation_probability: 0.12
