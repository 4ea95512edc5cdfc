# Mosaics for a network with anchors and no second pass, which has to learn large faces too.
defaults: [mosaic, _self_]
batches:
  - {side: 288, images: 3, tiles: [2, 3, 3]}
  - {side: 288, images: 3, tiles: [1, 2, 4]}
crops_per_image: 14
face_count_exponent: 0.12
max_rotation_degrees: 0
max_face: null
crop:
  min_face_ratio: 0.14
  max_face_ratio: 0.95
  max_zoom: 2.0
  native_scale_probability: 0.15
  max_aspect_ratio: 1.0
  close_up_probability: 0.0
