"""Necks take a backbone's `channels`, mix its feature maps, and report their own `channels`."""
