# Faces of about one window size, for a model that covers the other sizes with an image pyramid.
defaults: [face_windows, _self_]
batches: [{side: 96, images: 32}]
min_face: 14
crop: {min_face_size: 20}
