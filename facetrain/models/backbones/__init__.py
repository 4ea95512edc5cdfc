"""Backbones map an image to a list of feature maps, and report their `channels` and `strides`."""
