# @package _global_
defaults:
  - /cascade
  - _self_

landmarks: auto

procedure:
  _target_: facetrain.training.MtcnnStages
  scales: {min_face_size: 20, factor: 0.709}
  stage_thresholds: [0.6, 0.3]
  batches: [32, 16, 8]
  hard_example_fraction: 0.7
  box_weight: 0.5
  landmark_weights: [0.5, 0.5, 1.0]
  lr: 2e-3

inference:
  iou: 0.7
