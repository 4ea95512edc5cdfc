_target_: lightning.pytorch.loggers.WandbLogger
project: facetrain
entity: null
name: null  # default: the name of the run directory
offline: false
