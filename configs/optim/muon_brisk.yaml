# A higher learning rate and a longer decay.
defaults: [muon, _self_]
optimizer:
  lr: 0.025
  weight_decay: 0.01
schedule:
  constant_fraction: 0.15
roi_lr_scale: 0.5  # times lr, for a second stage
