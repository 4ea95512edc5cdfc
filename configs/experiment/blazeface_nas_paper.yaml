# @package _global_
# PaddleDetection trains this edition as it does BlazeFace.
# Source: configs/face_detection/blazeface_nas.yml of PaddlePaddle/PaddleDetection at 44fac5e.
# Departures: those of blazeface_paper.yaml.
defaults:
  - blazeface_paper
  - override /model: blazeface_nas
