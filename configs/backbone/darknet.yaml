# @package model.backbone
_target_: facetrain.models.Darknet
widths: [16, 24, 48, 64]
depths: [1, 1, 2, 2]
stem_stride: 2
extra: 1
