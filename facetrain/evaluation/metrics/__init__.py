"""Matching and metrics, on arrays."""
