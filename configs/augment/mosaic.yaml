# Mosaics of crops around faces: every batch has faces of every size, and little background.
_target_: facetrain.data.Augmentation
batches:
  - {side: 384, images: 3, tiles: [3, 4, 6]}
crops_per_image: 10
face_count_exponent: 0.35
max_rotation_degrees: 35
rotation_probability: 0.25
min_face: 7
max_face: 160
crop:
  _target_: facetrain.data.FaceWindow
  min_face_size: 8
  min_face_ratio: 0.12
  max_face_ratio: 0.75
  max_zoom: 1.3
  background_probability: 0.05
  native_scale_probability: 0.2
  max_aspect_ratio: 1.2
  close_up_probability: 0.1
colour:
  RandomBrightnessContrast: {brightness_limit: 0.15, contrast_limit: 0.25, p: 0.5}
  ToGray: {p: 0.05}
