_target_: facetrain.objectives.Focal
alpha: 0.25
gamma: 2.0
