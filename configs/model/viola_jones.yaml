# @package _global_
defaults:
  - /cascade
  - _self_

procedure:
  _target_: facetrain.training.ViolaJones
  scales: {min_face_size: 30, factor: 0.85}
  rounds: 12
  faces: 14000
  negatives: 6000
  jitter: 0.05
  initial_stump_count: 6
  growth: 1.6
  max_stump_count: 150
  features: 1500
  recall: 0.996

inference:
  iou: 0.3
