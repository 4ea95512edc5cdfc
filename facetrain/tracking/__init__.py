"""Associating detections across the frames of a video."""
