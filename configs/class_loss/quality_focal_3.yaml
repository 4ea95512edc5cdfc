# A lower focusing exponent and a background weight of 3, which leave few priors above the score threshold.
defaults: [quality_focal, _self_]
beta: 1.0
background_weight: 3.0
