# @package model.backbone
_target_: facetrain.models.FaceBoxesNet
stem:
  - {layer: crelu, kernel: 7, stride: 4, out: 24}
  - {layer: max_pool, kernel: 3, stride: 2}
  - {layer: crelu, kernel: 5, stride: 2, out: 64}
  - {layer: max_pool, kernel: 3, stride: 2}
