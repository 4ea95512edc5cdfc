_target_: facetrain.objectives.DIoU
weight: 4.0
