# @package model.backbone
_target_: facetrain.models.TimmBackbone
name: mobilenetv3_small_100
pretrained: false
strides: ${model.priors.strides}
