_target_: facetrain.objectives.SquaredConfidenceError
background_weight: 0.5
