# @package model.backbone
_target_: facetrain.models.BlazeNet
stem: 12
stages:
  - [{out: 12}, {out: 12, stride: 2}, {out: 12}, {mid: 16, out: 24, stride: 2}, {mid: 12, out: 24}]
  - [{mid: 16, out: 72, stride: 2}, {mid: 12, out: 72}]
