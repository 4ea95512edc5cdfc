_target_: facetrain.objectives.SquaredOffsetError
weight: 5.0
