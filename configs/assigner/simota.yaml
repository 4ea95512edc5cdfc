_target_: facetrain.objectives.SimOTA
radius: 2.5
top_k: 10
iou_weight: 3.0
