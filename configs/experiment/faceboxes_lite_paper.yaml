# @package _global_
# PaddleDetection trains this edition as it does BlazeFace.
# Sources, in PaddlePaddle/PaddleDetection: configs/face_detection/faceboxes_lite.yml at 97e57da,
# ppdet/modeling/architectures/faceboxes.py at 0449af0, and ppdet/modeling/backbones/faceboxnet.py at db2d30d.
# Departures: those of blazeface_paper.yaml.
defaults:
  - blazeface_paper
  - override /model: faceboxes_lite
