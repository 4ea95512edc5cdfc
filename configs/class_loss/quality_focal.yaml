_target_: facetrain.objectives.QualityFocal
beta: 2.0
