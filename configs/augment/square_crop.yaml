# Random squares that contain a whole face (S3FD, FaceBoxes).
_target_: facetrain.data.Augmentation
batches: [{side: 640, images: 8}]
min_face: 8
crop:
  _target_: facetrain.data.SquareCrop
colour:
  ColorJitter: {brightness: 0.125, contrast: 0.5, saturation: 0.5, hue: 0.07, p: 0.5}
