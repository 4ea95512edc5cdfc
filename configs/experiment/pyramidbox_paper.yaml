# @package _global_
# The authors' release: 160 epochs of WIDER's 12,880 images, 16 at a time, from ImageNet's VGG16, which is downloaded.
# Source: PaddleCV/face_detection/{pyramidbox,train}.py of PaddlePaddle/models.
# Departures: biases have the kernels' learning rate, and the head task has no maximum over background scores.
defaults:
  - override /model: pyramidbox
  - override /backbone: vgg_reduced
  - override /augment: data_anchor
  - override /assigner: iou
  - override /class_loss: softmax
  - override /box_loss: smooth_l1
  - override /optim: sgd

steps: 128800
model:
  backbone: {pretrained: true, atrous: false, extra_widths: [512, 256]}
  neck: {width: 256}
augment:
  global_batch: true
  batches: [{side: 640, images: 16}]
  crop: {scales: [16, 32, 64, 128, 256, 512]}
optim:
  optimizer: {lr: 1e-3}
  schedule: {warmup_steps: 0, milestones: [0.619, 0.775, 0.931]}
inference: {suppression: nms, iou: 0.3, largest_face: 640}
