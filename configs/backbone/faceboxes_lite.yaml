# @package model.backbone
_target_: facetrain.models.FaceBoxesNet
levels: 2
stem:
  - {layer: crelu_paddle, kernel: 3, stride: 2, out: 8}
  - {layer: crelu_paddle, kernel: 3, stride: 2, out: 24}
  - {layer: avg_pool, kernel: 3}
  - {layer: conv, kernel: 3, stride: 2, out: 48}
  - {layer: conv, kernel: 1, out: 64}
