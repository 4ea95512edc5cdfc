# face_windows for networks whose finest stride is 32: they detect no small faces, and need more context.
defaults: [face_windows, _self_]
batches:
  - {side: 256, images: 16}
  - {side: 256, images: 16}
  - {side: 256, images: 16}
  - {side: 640, images: 3}
min_face: 10
crop:
  min_face_size: 16
