optimizer:
  _target_: facetrain.training.Muon
  lr: 1e-2
  weight_decay: 0.02
schedule:
  _target_: facetrain.training.LinearDecay
  warmup_steps: 40
  constant_fraction: 0.3
backbone_lr_scale: 1.0  # times lr, for the backbone's kernels
head_lr_scale: 1.0      # the same for the head's kernels
head_bias_lr_scale: 1.0
frozen_modules: []      # whose parameters do not train, as [backbone]
frozen_norm_fraction: 0.3  # of the run, at its end, in which batch normalization uses its running statistics
ema_decay: 0.999    # the decay that the moving average of the weights ramps up to; 0 turns it off
