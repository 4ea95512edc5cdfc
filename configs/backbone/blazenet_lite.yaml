# @package model.backbone
_target_: facetrain.models.BlazeNet
lite: true
stem: 24
stem_kernel: 5
stages:
  - [{out: 24}, {out: 28}, {out: 32, stride: 2}, {out: 36}, {out: 42}, {out: 48, stride: 2},
     {out: 56}, {out: 64}, {out: 72}, {out: 80}, {out: 88}]
  - [{out: 96, stride: 2}, {out: 96}, {out: 96}, {out: 96}, {out: 96}]
