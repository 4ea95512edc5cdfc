# Arguments of Lightning's Trainer, and `compile`.
accelerator: auto
devices: 1
precision: auto  # mixed where the hardware gains from it
compile: auto    # compile the step and capture it as a CUDA graph. auto: with CUDA, if the run is long enough
log_every_n_steps: 20
