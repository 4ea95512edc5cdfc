_target_: facetrain.objectives.MinedSoftmax
negatives_per_positive: 3
