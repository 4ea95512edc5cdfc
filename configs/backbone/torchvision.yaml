# @package model.backbone
_target_: facetrain.models.TorchvisionBackbone
name: resnet18
pretrained: false
strides: ${model.priors.strides}
