"""Detectors that classify windows on an image pyramid."""
