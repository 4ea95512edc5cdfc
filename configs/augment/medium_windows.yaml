# face_windows for networks whose coarsest stride is 32, which have larger receptive fields.
defaults: [face_windows, _self_]
batches:
  - {side: 128, images: 16}
  - {side: 192, images: 8}
  - {side: 384, images: 3}
