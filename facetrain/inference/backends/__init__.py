"""Backends run a network on a padded batch."""
