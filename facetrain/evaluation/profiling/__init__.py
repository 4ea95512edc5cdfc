"""Latency and complexity of models."""
