# One process per device. The launcher, torchrun or SLURM's srun, sets the process count.
defaults: [default, _self_]
strategy: ddp
