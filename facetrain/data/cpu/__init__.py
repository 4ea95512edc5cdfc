"""Augmentation and loading on the CPU."""
