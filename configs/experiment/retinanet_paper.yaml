# @package _global_
# RetinaNet-50: ResNet-50 from ImageNet, which is downloaded; five levels, and towers of four layers.
# Source: configs/12_2017_baselines/retinanet_R-50-FPN_1x.yaml of facebookresearch/Detectron, with its default
# thresholds and smooth L1 beta; the box weights of 1 are those of torchvision's retinanet.py.
# Departures: square anchors only, square crops of 768 pixels in place of a short side of 800, trainable batch
# normalization in the backbone and the pyramid, and a top-down pathway that includes P6 and P7.
defaults:
  - override /model: retinanet
  - override /backbone: torchvision
  - override /augment: square_crop
  - override /assigner: iou
  - override /class_loss: focal
  - override /box_loss: smooth_l1
  - override /optim: sgd

steps: 90000
model:
  backbone: {name: resnet50, pretrained: true, extra_width: 256}
  neck: {width: 256}
  head: {depth: 4}
  coder: {center_unit: 1.0, size_unit: 1.0}
  priors:
    strides: [8, 16, 32, 64, 128]
    sizes: [[32, 40, 51], [64, 81, 102], [128, 161, 203], [256, 323, 406], [512, 645, 813]]
assigner: {threshold: 0.5, ignore_iou_threshold: 0.4}
box_loss: {beta: 0.11}
augment:
  global_batch: true
  batches: [{side: 768, images: 16}]
optim:
  optimizer: {lr: 1e-2, weight_decay: 1e-4}
  schedule: {warmup_steps: 500, milestones: [0.667, 0.889]}
inference: {suppression: nms, iou: 0.5, largest_face: 640}
