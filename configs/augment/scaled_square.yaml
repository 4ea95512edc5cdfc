# Squares of fixed fractions of the shorter dimension, which may be larger than the image (YuNet, SCRFD).
_target_: facetrain.data.Augmentation
batches: [{side: 640, images: 32}]
min_face: 0
fill: 128
crop:
  _target_: facetrain.data.ScaledSquare
  factors: [0.5, 0.7, 0.9, 1.1, 1.3, 1.5]
