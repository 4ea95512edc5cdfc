# @package _global_
# PaddleDetection's static-graph recipe for BlazeFace. Its published figures are from `face_eval --multi_scale`.
# Sources, in PaddlePaddle/PaddleDetection: configs/face_detection/blazeface.yml at 97e57da;
# ppdet/modeling/architectures/blazeface.py at 0449af0 for the matching and the head;
# docs/featured_model/FACE_DETECTION_en.md at 0363500 for the batch of 4 x 8 images; and those of augment/paddle.yaml.
# Departures: those of augment/paddle.yaml, and batch normalization with eps 1e-2 and no weight decay.
defaults:
  - override /model: blazeface
  - override /augment: paddle
  - override /assigner: iou
  - override /class_loss: softmax
  - override /box_loss: smooth_l1
  - override /optim: rmsprop

steps: 320000
model:
  mean: [123, 117, 104]
  std: [127.502231, 127.502231, 127.502231]
augment: {global_batch: true}
inference: {suppression: nms, iou: 0.3}
objective:
  # With landmarks=true. From ppdet/modeling/losses/ssd_with_lmk_loss.py at 776ca93, whose own recipe uses SGD.
  landmark_loss: {weight: 0.4, beta: 1.0}
