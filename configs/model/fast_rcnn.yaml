# @package _global_
# RoI pooling and one multi-task loss, on the proposals of a frozen detector.
defaults:
  - faster_rcnn
  - _self_

model:
  _target_: facetrain.models.ExternalProposalDetector
  proposer:
    _target_: facetrain.loading.ProposerFile
    weights: kestrel  # anything that facetrain.load takes
  neck: {levels: 1}
  head: null
  priors: {strides: [8], sizes: null}
  roi_extractor:
    _target_: facetrain.models.RoIPool
  roi_head:
    landmarks: ${landmarks}
    svd_rank: null

objective:
  _target_: facetrain.objectives.RoIObjective
