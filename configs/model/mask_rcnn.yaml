# @package _global_
# Faster R-CNN with a parallel mask head. Faces without a polygon are learned as their inscribed ellipses.
defaults:
  - faster_rcnn
  - _self_

model:
  _target_: facetrain.models.MaskDetector
  mask_head:
    _target_: facetrain.models.MaskHead
    _partial_: true
    roi_size: 14
    width: 16
    depth: 2

objective:
  roi_loss:
    _target_: facetrain.objectives.MaskRCNNLoss
