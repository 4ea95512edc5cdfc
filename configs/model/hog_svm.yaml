# @package _global_
defaults:
  - /cascade
  - _self_

procedure:
  _target_: facetrain.training.HogSvm
  scales: {min_face_size: 36, factor: 0.85}
  side: 36
  cell: 3
  svm_c: 0.02
  rounds: 3
  faces: 14000
  negatives: 8000
  jitter: 0.03

inference:
  iou: 0.3
