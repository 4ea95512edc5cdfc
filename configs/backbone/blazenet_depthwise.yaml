# @package model.backbone
defaults: [blazenet, _self_]
dense_middle: false
hard_swish: true
