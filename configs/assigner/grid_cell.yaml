_target_: facetrain.objectives.GridCellAssigner
