# @package _global_
# PaddleDetection trains this edition as it does BlazeFace.
# Source: configs/face_detection/blazeface_nas_v2.yml of PaddlePaddle/PaddleDetection at 74b491b.
# Departures: those of blazeface_paper.yaml.
defaults:
  - blazeface_paper
  - override /model: blazeface_nas_v2
