# @package _global_
# PaddleDetection 2's recipe: 1,000 epochs of 402 steps. It has 8 images per GPU and states no GPU count; the total of
# 32 is that of the static-graph recipe.
# Sources, in PaddlePaddle/PaddleDetection: optimizer_1000e.yml at f58ce4a, face_reader.yml at 4f08ab9 and
# blazeface_fpn.yml at 8467087, in configs/face_detection/_base_; backbones/blazenet.py at 8467087,
# necks/blazeface_fpn.py at 326824e, heads/face_head.py at 3428e1a and losses/ssd_loss.py at 03d4d06, in
# ppdet/modeling; and ppdet/data/transform/operators.py at 005e0ff.
# Departures: those of blazeface_paper.yaml; the neck's kernels have the full learning rate in place of a tenth; the
# warm-up starts from 0 in place of a third; the color changes are applied in two pairs; and the faces of a crop are
# not limited to 90.
defaults:
  - blazeface_paper
  - _self_
  - override /model: blazeface_fpn_ssh

steps: 402000
augment:
  fill: 114  # the mean over the channels of the source's fill color
  # The source's brightness shift is at most 1.125 gray levels, its contrast is a gain, and its hue angle is
  # uniform over the whole circle.
  colour:
    ColorJitter: {brightness: 0, contrast: 0, hue: 0.5}
    RandomBrightnessContrast: {brightness_limit: 0, contrast_limit: 0.5, p: 0.5}
optim:
  schedule: {warmup_steps: 500, milestones: [0.333, 0.8]}
  head_bias_lr_scale: 1.0
