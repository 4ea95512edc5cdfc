# @package model.backbone
_target_: facetrain.models.YuNetBackbone
stem: 16
fine: [32, 64]
levels: [64, 64, 64]
