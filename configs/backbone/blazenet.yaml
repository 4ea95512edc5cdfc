# @package model.backbone
_target_: facetrain.models.BlazeNet
stem: 24
stages:
  - - {out: 24}
    - {out: 24}
    - {out: 48, stride: 2}
    - {out: 48}
    - {out: 48}
    - {mid: 24, out: 96, stride: 2}
    - {mid: 24, out: 96}
    - {mid: 24, out: 96}
  - - {mid: 24, out: 96, stride: 2}
    - {mid: 24, out: 96}
    - {mid: 24, out: 96}
