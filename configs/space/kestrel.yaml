# The widths and depths of kestrel's first stage, starting from the bundled one.
base: kestrel_lite
choices:
  stem: [16, 24, 32, 48]
  width8: [16, 24, 32, 48, 64]
  width16: [32, 48, 64, 80, 96]
  width32: [48, 64, 80, 96, 128]
  depth8: &depths [0, 1, 2, 3]
  depth16: *depths
  depth32: *depths
  neck: [16, 24, 32, 48]
start: {stem: 32, width8: 32, width16: 48, width32: 80, depth8: 1, depth16: 1, depth32: 1, neck: 32}
model:
  backbone:
    stem: $stem
    widths: [$width8, $width16, $width32]
    depths: [$depth8, $depth16, $depth32]
  neck:
    width: $neck
