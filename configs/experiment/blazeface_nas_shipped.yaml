# @package _global_
# The bundled blazeface_nas.
defaults:
  - override /model: blazeface_nas

steps: 74634
