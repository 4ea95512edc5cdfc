# Small crops around faces, so that few pixels are spent on background. Every fourth batch has large crops.
_target_: facetrain.data.Augmentation
batches:  # the steps cycle through these
  - {side: 96, images: 28}
  - {side: 128, images: 16}
  - {side: 128, images: 16}
  - {side: 320, images: 3}
crops_per_image: 6
crop:
  _target_: facetrain.data.FaceWindow
  min_face_size: 8
  max_face_ratio: 0.6
colour:
  RandomBrightnessContrast: {brightness_limit: 0.15, contrast_limit: 0.25, p: 0.5}
  ToGray: {p: 0.05}
