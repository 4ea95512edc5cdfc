# @package _global_
# The bundled blazeface.
defaults:
  - override /model: blazeface

steps: 14000
