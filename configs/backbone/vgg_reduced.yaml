# @package model.backbone
_target_: facetrain.models.ReducedVGG
atrous: true
extra_widths: [512, 256, 256, 256, 256]
pretrained: false
