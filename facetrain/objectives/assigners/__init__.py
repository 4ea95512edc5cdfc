"""Assigners match priors to target faces."""
