optimizer:
  _target_: facetrain.training.RMSProp
  lr: 1e-3
  weight_decay: 5e-4
schedule:
  _target_: facetrain.training.StepDecay
  warmup_steps: 0
  milestones: [0.75, 0.9375]
backbone_lr_scale: 0.1
head_bias_lr_scale: 2.0
ema_decay: 0
