# face_windows at the input size of a fixed grid, which cannot separate small faces.
defaults: [face_windows, _self_]
batches: [{side: 224, images: 12}]
min_face: 10
crop: {min_face_size: 20}
