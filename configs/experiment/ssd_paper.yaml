# @package _global_
# SSD512 on ImageNet's VGG16, which is downloaded. Sources: examples/ssd/ssd_pascal.py of weiliu89/caffe for the loss
# and the solver, and configs/ssd/ssd512_coco.py of open-mmlab/mmdetection for the seven levels and their anchors.
# Departures: square anchors only, square crops around faces, and a 3x3 kernel in place of 4x4 in the last layer.
defaults:
  - override /model: ssd
  - override /backbone: vgg_reduced
  - override /augment: square_crop
  - override /assigner: iou
  - override /class_loss: softmax
  - override /box_loss: smooth_l1
  - override /optim: sgd

steps: 120000
model:
  backbone: {pretrained: true}
  priors:
    strides: [8, 16, 32, 64, 128, 256, 512]
    sizes: [[20, 32], [51, 82], [133, 169], [215, 252], [296, 334], [378, 417], [460, 499]]
assigner: {threshold: 0.5}
augment:
  global_batch: true
  batches: [{side: 512, images: 32}]
optim:
  optimizer: {lr: 1e-3}
  schedule: {warmup_steps: 0, milestones: [0.667, 0.833]}
inference: {suppression: nms, iou: 0.45, largest_face: 400}
