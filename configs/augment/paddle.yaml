# PaddleDetection's: half the images are padded to a larger canvas, then one of two samplers crops them.
# Sources, in PaddlePaddle/PaddleDetection: static/ppdet/data/transform/operators.py at a4baa2f, and
# ppdet/data/transform/op_helper.py at 0363500.
# Departures: the four color changes are applied together in place of independently, each with the same probability;
# all padding is gray, where data-anchor sampling pads with black; and a crop is not redrawn if all its faces are
# under `min_face`.
_target_: facetrain.data.Augmentation
batches: [{side: 640, images: 32}]
min_face: 8
fill: 127
crop:
  _target_: facetrain.data.Expand
  crop:
    _target_: facetrain.data.OneOf
    crops:
      - {_target_: facetrain.data.DataAnchor, scales: [16, 32, 64, 128]}
      - {_target_: facetrain.data.SquareCrop}
colour:
  ColorJitter: {brightness: 0.125, contrast: 0.5, saturation: 0.5, hue: 0.07, p: 0.5}
