_target_: facetrain.objectives.IoUMatcher
threshold: 0.35
