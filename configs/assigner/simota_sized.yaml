# SimOTA for two levels, each held to its own sizes of face, with several priors for a face from the first step.
defaults: [simota, _self_]
sizes: [[0, 48], [24, .inf]]
min_positives: 3
