# @package _global_
# Spatial pyramid pooling of one shared feature map, on the proposals of a frozen detector.
defaults:
  - fast_rcnn
  - _self_

model:
  roi_extractor:
    _target_: facetrain.models.SpatialPyramidPool
    roi_size: 6  # with grids of 3, 2 and 1, as in the paper
