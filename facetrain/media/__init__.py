"""Cropping, blurring and drawing faces; reading and writing video."""
