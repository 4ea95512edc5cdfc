"""Training the detectors that learn in stages, each on the errors of the earlier stages."""
