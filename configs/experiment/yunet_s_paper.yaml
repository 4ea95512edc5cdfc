# @package _global_
# As YuNet-n's, with closer crops and with the DIoU loss that the released weights record.
# Sources, in ShiqiYu/libfacedetection.train: configs/yunet_s.py at 9b1b485, which has EIoU, and the config in the
# metadata of weights/yunet_s.pth.
# Departures: those of yunet_paper.yaml.
defaults:
  - yunet_paper
  - _self_
  - override /model: yunet_s
  - override /box_loss: diou

augment:
  crop: {factors: [0.3, 0.45, 0.6, 0.8, 1.0]}
box_loss: {weight: 5.0}
