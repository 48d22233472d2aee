"""Faults of the learning rate and its schedule."""
