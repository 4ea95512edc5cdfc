# @package _global_
# The recipe of FaceBoxes.PyTorch: 300 epochs of 403 steps.
# Source: train.py, test.py, data/{config,data_augment}.py, layers/functions/prior_box.py,
# layers/modules/multibox_loss.py and utils/box_utils.py of zisianw/FaceBoxes.PyTorch at 22efc6a.
# Departures: a face gets its best anchor even below an IoU of 0.2; `min_face` bounds the square root of the area in
# place of the shorter side, and a crop is not redrawn if all its faces are under it; density anchors are centered in
# the cell; the four color changes are applied in two pairs in place of independently; and batch normalization has
# eps 1e-2 and no weight decay.
defaults:
  - override /model: faceboxes
  - override /augment: square_crop
  - override /assigner: iou
  - override /class_loss: softmax_7
  - override /box_loss: smooth_l1
  - override /optim: sgd

steps: 120900
model:
  mean: [123, 117, 104]
  std: [1, 1, 1]
augment:
  global_batch: true
  batches: [{side: 1024, images: 32}]
  min_face: 16
  # The source's brightness is a shift of up to 32 gray levels, and its contrast is a gain.
  colour:
    ColorJitter: {brightness: 0, contrast: 0, hue: 0.1}
    RandomBrightnessContrast: {brightness_limit: 0.125, contrast_limit: 0.5, p: 0.5}
box_loss: {weight: 2.0}
optim:
  optimizer: {lr: 1e-3}
  schedule: {warmup_steps: 0, milestones: [0.667, 0.833]}
inference: {suppression: nms, iou: 0.3, largest_face: 640}
