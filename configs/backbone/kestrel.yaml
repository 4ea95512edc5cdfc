# @package model.backbone
_target_: facetrain.models.KestrelNet
stem: 32
widths: [32, 48, 80]
depths: [1, 1, 1]
