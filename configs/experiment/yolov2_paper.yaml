# @package _global_
# YOLOv2 at 416: Darknet-19, one anchor for each face, and centers that stay in their cells.
# Source: Darknet's cfg/yolov2-voc.cfg, as thtrieu/darkflow has it, for the layers, the solver and the thresholds.
# Departures: random weights in place of ImageNet's; square anchors; square crops of one size; quality focal and
# smooth L1 losses in place of squared errors; the ignore threshold applies to anchors, not to predicted boxes.
defaults:
  - override /model: yolov2
  - override /backbone: darknet
  - override /augment: square_crop
  - override /assigner: iou
  - override /class_loss: quality_focal
  - override /box_loss: smooth_l1
  - override /optim: sgd

steps: 80200
model:
  backbone:
    widths: [32, 64, 128, 256, 512, 1024]
    depths: [1, 1, 2, 2, 3, 3]
    stem_stride: 1
    extra: 2
  priors: {strides: [32]}
  coder: {_target_: facetrain.models.CellCoder, stride: 32}
assigner: {threshold: 1.0, ignore_iou_threshold: 0.6}
augment:
  global_batch: true
  batches: [{side: 416, images: 64}]
optim:
  optimizer: {lr: 1e-3}
  schedule: {warmup_steps: 1000, milestones: [0.499, 0.748]}
inference: {suppression: nms, iou: 0.45, largest_face: 400}
