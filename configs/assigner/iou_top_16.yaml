defaults: [iou_top, _self_]
max_positives: 16
