# The search space of BlazeFace's NAS editions: 23,514,624 networks. The start is blazeface_nas.
base: blazeface_nas
choices:
  a: [4, 8, 12, 16, 20, 24, 32]
  b: [8, 12, 16, 20, 24, 32, 40, 48, 64]
  c: &wide [8, 12, 16, 24, 32, 40, 48, 64, 72, 80, 88, 96]
  d: *wide
  m1: &middle [8, 12, 16, 20, 24, 32]
  m2: *middle
  m3: *middle
  m4: *middle
  pairs: [true, false]
start: {a: 12, b: 12, c: 24, d: 72, m1: 16, m2: 12, m3: 16, m4: 12, pairs: false}
model:
  backbone:
    stem: $a
    pairs: $pairs
    stages:
      - [{out: $a}, {out: $b, stride: 2}, {out: $b}, {mid: $m1, out: $c, stride: 2}, {mid: $m2, out: $c}]
      - [{mid: $m3, out: $d, stride: 2}, {mid: $m4, out: $d}]
