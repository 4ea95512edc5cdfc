# Larger crops and fewer tiny faces, from which a short run learns more.
defaults: [mosaic, _self_]
batches:
  - {side: 384, images: 3, tiles: [2, 3, 3]}
face_count_exponent: 0.12
crop:
  min_face_ratio: 0.1
  native_scale_probability: 0.1
  close_up_probability: 0.05
