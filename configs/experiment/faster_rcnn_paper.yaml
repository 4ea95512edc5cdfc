# @package _global_
# Faster R-CNN, trained jointly: VGG16 from ImageNet, which is downloaded; one level, at stride 16.
# Source: faster_rcnn_end2end for VGG16 on VOC, and lib/fast_rcnn/config.py, of py-faster-rcnn; the proposal network's
# box weights and both smooth L1 betas are those of torchvision's rpn.py and roi_heads.py.
# Departures: square anchors, with 64 pixels added; square crops; mined negatives in place of 256 random anchors; fewer
# proposals; fc6 and fc7 start from random weights, and pool the output of the proposal network's 3x3 layer.
defaults:
  - override /model: faster_rcnn
  - override /backbone: torchvision
  - override /augment: square_crop
  - override /assigner: iou
  - override /class_loss: softmax
  - override /box_loss: smooth_l1
  - override /optim: sgd

steps: 70000
model:
  backbone: {name: vgg16, pretrained: true}
  proposal_selector: {proposals_per_image: 128}
  roi_extractor: {_target_: facetrain.models.RoIPool, roi_size: 7}
  roi_head: {width: 4096}
  neck: {width: 512, levels: 1}
  coder: {center_unit: 1.0, size_unit: 1.0}
  priors:
    strides: [16]
    sizes: [[64, 128, 256, 512]]
assigner: {threshold: 0.7, ignore_iou_threshold: 0.3}
class_loss: {negatives_per_positive: 1}
box_loss: {beta: 0.111}
augment:
  global_batch: true
  batches: [{side: 608, images: 2}]
optim:
  optimizer: {lr: 1e-3}
  schedule: {warmup_steps: 0, milestones: [0.714]}
inference: {iou: 0.3, largest_face: 600}
