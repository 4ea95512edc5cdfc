# For a head of 3x3 convolutions. AdamW moves each of a logit's several hundred weights by the learning rate, and at
# the full rate the network suppresses that noise by letting a fifth of its channels die.
defaults: [muon_brisk, _self_]
optimizer:
  lr: 0.022
head_lr_scale: 0.08
