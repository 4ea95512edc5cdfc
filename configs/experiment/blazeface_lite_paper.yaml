# @package _global_
# PaddleDetection trains this edition as it does BlazeFace.
# Source: configs/face_detection/blazeface.yml of PaddlePaddle/PaddleDetection at 97e57da, with `lite_edition: true`.
# Departures: those of blazeface_paper.yaml.
defaults:
  - blazeface_paper
  - override /model: blazeface_lite
