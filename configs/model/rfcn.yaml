# @package _global_
# Faster R-CNN's proposal network, with position-sensitive score maps and no layer after the pooling.
defaults:
  - override /backbone: kestrel
  - override /augment: medium_windows

model:
  _target_: facetrain.models.TwoStageDetector
  proposal_selector:
    _target_: facetrain.models.TopKSelector
    proposals_per_image: 32
  roi_extractor:
    _target_: facetrain.models.PositionSensitiveRoIAlign
    _partial_: true
    roi_size: 3
  roi_head:
    _target_: facetrain.models.VotingHead
    _partial_: true
  neck:
    _target_: facetrain.models.PlainFPN
    _partial_: true
    width: 32
    levels: 2
  head:
    _target_: facetrain.models.PointHead
    initial_log_scale: 0.0
  priors:
    strides: [8, 16]
    sizes: [[16, 24], [40, 72, 128]]

objective:
  roi_loss:
    _target_: facetrain.objectives.FastRCNNLoss

inference:
  suppression: nms
