# @package _global_
defaults:
  - override /backbone: kestrel
  - override /augment: mosaic
  - override /assigner: simota_sized
  - override /class_loss: quality_focal_3

landmarks: auto

model:
  neck:
    _target_: facetrain.models.PlainFPN
    _partial_: true
    width: 32
    levels: 2
  head:
    _target_: facetrain.models.PointHead
  priors:
    strides: [8, 16]
  coder:
    center_unit: 1.0
    size_unit: 1.0
  second_pass:
    _target_: facetrain.models.DownscaledPass
    downscale_factor: 4
    min_face_size: 64

inference:
  suppression: blend_whole
  iou: 0.4
  largest_face: 480

box_loss:
  weight: 2.5
objective:
  landmark_loss:
    weight: 0.25

loader:
  cache_gb: 13  # all of WIDER's images would take 45
