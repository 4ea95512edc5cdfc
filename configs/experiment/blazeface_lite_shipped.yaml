# @package _global_
# The bundled blazeface_lite.
defaults:
  - override /model: blazeface_lite

steps: 6500
