defaults:
  - _self_
  - data: wider_face
  - augment: face_windows
  - assigner: iou_top
  - class_loss: softmax_7
  - box_loss: diou
  - optim: muon
  - trainer: default
  - logger: csv
  - backbone: null
  - model: blazeface   # chooses the backbone, and may choose other groups above
  - experiment: null   # a published recipe; it overrides all the other groups

budget: null      # wall-clock time to train for: 90s, 5m, 2h. One hour, unless `steps` is set
steps: null       # a step count instead of a budget; such a run is reproducible
seed: 0
run_dir: null     # default: a new directory under output/
from_run: null    # a run directory whose config replaces these defaults
init: null        # weights to start from
init_modules: {}  # weights for single modules, as +init_modules.roi_head=kestrel; `init` replaces them
init_rate: 0.15   # with init, the learning rate is this fraction of the recipe's
retention: auto   # with init, the weight of the loss that preserves the initial weights' outputs; 0 disables it
landmarks: false  # learn five points too; auto does if the labels have them
class_names: []   # with data.multi_class=true, the order of the model's classes. Default: the dataset's
save_every: 30s   # the interval between checkpoints
hold_out: false   # validate on a tenth of the training images, even if the set has a validation split
train_share: 1.0  # the fraction of the training images to use
cluster_anchors: false  # replace the sizes of the model's anchors by clusters of the data's

mix: {}           # more data to train on, as mix.NAME.data=FORMAT mix.NAME.root=DIR mix.NAME.weight=0.5
teacher: null     # weights to distil
unlabelled: null  # a directory of images for the teacher to label

distillation:
  scores: auto   # how far a face's target score moves from 1 to the teacher's. auto: 0 beside features, else 0.3
  boxes: 0.0     # how far a labelled box moves to the teacher's
  features: 4.0  # weight of the loss on the feature maps of a teacher that runs in torch

procedure:
  _target_: facetrain.training.NetworkProcedure

model:
  _target_: facetrain.models.DenseDetector
  class_count: 1  # set from class_names
  neck: null
  head:
    _partial_: true
    landmarks: ${landmarks}
  priors:
    _target_: facetrain.models.PriorGenerator
  coder:
    _target_: facetrain.models.BoxCoder

# Stored with the weights.
inference:
  suppression: blend  # or nms, blend_whole, nested
  iou: 0.35
  largest_face: 192   # size="auto" detects larger faces in a downscaled copy
  padding: constant   # up to the stride: black, or symmetric to mirror the image

objective:
  _target_: facetrain.objectives.Objective
  assigner: ${assigner}
  class_loss: ${class_loss}
  box_loss: ${box_loss}
  landmark_loss:
    _target_: facetrain.objectives.LandmarkLoss
    weight: 0.1
    beta: 0.11

validation:
  checks: 4     # validations during training, at equal intervals; the last is at its end
  share: 0.08   # the fraction of the training time that they may take together

loader:
  workers: auto  # processes. auto: none on a CPU, which uses threads; all cores but one with a GPU
  cache_gb: 2    # of decoded images, and never more than 70% of the free memory
  on_device: auto  # keep the images on the training device and augment them there. auto: with CUDA
  pool_gb: auto    # of images on the device; a larger set rotates through it. auto: what the step leaves free
  batch_scale: auto  # multiplies `images` in augment.batches. auto: fills a CUDA device, in a run with a time budget
