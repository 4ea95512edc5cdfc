defaults: [softmax, _self_]
negatives_per_positive: 7
