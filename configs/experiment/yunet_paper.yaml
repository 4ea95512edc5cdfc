# @package _global_
# YuNet-n's recipe: 640 epochs of 403 steps, with RetinaFace's landmarks. The released weights are those of epoch 560.
# Sources, in ShiqiYu/libfacedetection.train: configs/yunet_n.py at 7ae3e3b; mmdet/models/dense_heads/yunet_head.py at
# 2a9e94c; mmdet/datasets/pipelines/transforms.py at 2e88e6f; and the metadata of weights/yunet_n.pth for the steps per
# epoch and the batch of 2 x 16 images.
# Departures: offsets are from the cell's center in place of its corner; SimOTA's candidates are only those near a
# face's center; landmarks outside the crop are ignored in place of clipped; and batch normalization has eps 1e-2 and,
# like the biases, no weight decay.
defaults:
  - override /model: yunet
  - override /data: retinaface
  - override /augment: scaled_square
  - override /assigner: simota
  - override /class_loss: objectness
  - override /box_loss: eiou
  - override /optim: sgd

steps: 257920
model:
  mean: [0, 0, 0]
  std: [1, 1, 1]
augment: {global_batch: true}
inference: {suppression: nms, iou: 0.45, largest_face: 384}
objective:
  landmark_loss: {beta: 0.1111}
