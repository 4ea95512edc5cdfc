_target_: facetrain.objectives.Objectness
