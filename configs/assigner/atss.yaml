_target_: facetrain.objectives.ATSS
candidates_per_level: 9
