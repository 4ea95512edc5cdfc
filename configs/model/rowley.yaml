# @package _global_
# Faces at any angle: a router estimates each window's angle, and a detector scores the derotated window.
defaults:
  - override /backbone: kestrel
  - override /augment: rotated_windows
  - override /assigner: simota_sized
  - override /class_loss: quality_focal_3

model:
  _target_: facetrain.models.RotationDetector
  average_logits: true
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
  proposal_selector:
    _target_: facetrain.models.ThresholdSelector
    score_threshold: 0.1
    proposals_per_megapixel: 200
  roi_extractor:
    _target_: facetrain.models.CropExtractor
    _partial_: true
    crop_scale: 1.6
  roi_head:
    _target_: facetrain.models.RouterHead
    _partial_: true
    width: 16

objective:
  roi_loss:
    _target_: facetrain.objectives.RouterLoss
