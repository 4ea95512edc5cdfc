# medium_windows, each rotated by a uniformly random angle.
defaults: [medium_windows, _self_]
max_rotation_degrees: 180
rotation_probability: 1.0
crop: {min_face_size: 20}  # the angle of a smaller face is rarely visible
min_face: 12
