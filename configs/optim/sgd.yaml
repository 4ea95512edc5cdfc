optimizer:
  _target_: torch.optim.SGD
  lr: 1e-2
  momentum: 0.9
  weight_decay: 5e-4
schedule:
  _target_: facetrain.training.StepDecay
  warmup_steps: 1500
  milestones: [0.625, 0.85]  # fractions of the run at which the learning rate is divided by 10
backbone_lr_scale: 1.0
head_bias_lr_scale: 1.0
ema_decay: 0
