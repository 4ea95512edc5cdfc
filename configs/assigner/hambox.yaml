_target_: facetrain.objectives.HAMBox
threshold: 0.35
anchors_per_face: 3
compensation_iou_threshold: 0.8
ignore_iou_threshold: 0.5
