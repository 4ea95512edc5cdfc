_target_: facetrain.objectives.EIoU
weight: 5.0
