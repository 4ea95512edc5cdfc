# @package _global_
# One window size, applied densely over an image pyramid. Overlapping boxes are accumulated.
defaults:
  - override /backbone: kestrel
  - override /augment: single_scale_windows

model:
  _target_: facetrain.models.PyramidDetector
  scale_count: 6
  scale_factor: 1.4
  backbone:
    widths: [32]
    depths: [2]
  head:
    _target_: facetrain.models.OffsetPoolingHead
    width: 48
  priors:
    strides: [8]
    sizes: [[32]]

inference:
  suppression: nms
