"""Training one network by gradient descent, in Lightning."""
