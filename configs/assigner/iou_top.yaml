# IoU matching with a low bar and a cap, which evens out the anchors of small and large faces.
_target_: facetrain.objectives.IoUMatcher
threshold: 0.25
max_positives: 40
