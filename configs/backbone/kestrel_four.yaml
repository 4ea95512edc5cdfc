# @package model.backbone
# Four levels, for a model with no neck, whose finest level needs a large receptive field of its own.
_target_: facetrain.models.KestrelNet
stem: 32
widths: [48, 64, 64, 64]
depths: [2, 1, 1, 0]
