_target_: facetrain.objectives.SmoothL1
weight: 1.0
beta: 1.0
