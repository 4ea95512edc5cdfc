_target_: lightning.pytorch.loggers.TensorBoardLogger
name: tensorboard
version: ""  # a resumed run logs to the same directory
default_hp_metric: false
