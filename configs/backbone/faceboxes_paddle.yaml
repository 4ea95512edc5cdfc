# @package model.backbone
_target_: facetrain.models.FaceBoxesNet
stem:
  - {layer: crelu_paddle, kernel: 7, stride: 4, out: 24}
  - {layer: max_pool, kernel: 3, stride: 2}
