"""Composing, validating and instantiating configs."""
