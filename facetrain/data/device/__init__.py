"""Warping and color jitter on the training device, from a pool of decoded images."""
