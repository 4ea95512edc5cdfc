# @package _global_
# Kestrel_lite with a second stage, which also predicts the landmarks.
defaults:
  - kestrel_lite
  - override /augment: mosaic_large
  - override /optim: muon_brisk

model:
  _target_: facetrain.models.TwoStageDetector
  average_logits: true  # the stages share no features, so their errors differ
  head:
    landmarks: false
  proposal_selector:
    _target_: facetrain.models.ThresholdSelector
    score_threshold: 0.1
    proposals_per_megapixel: 150
  roi_extractor:
    _target_: facetrain.models.CropExtractor
    _partial_: true
    crop_scale: 1.7
  roi_head:
    _target_: facetrain.models.CropHead
    _partial_: true
    widths: [24, 48, 64, 96]
    landmarks: ${landmarks}

inference:
  padding: symmetric  # black padding hides faces that the right or bottom edge cuts

objective:
  roi_loss:
    _target_: facetrain.objectives.RoILoss
    box_weight: 0.5
    landmark_weight: 2.0

init_rate: 0.06  # gives the fine-tuning learning rate of the other models
