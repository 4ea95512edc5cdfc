"""The parts of a second stage: proposal selectors, RoI extractors and RoI heads."""
