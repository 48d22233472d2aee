"""Faults of the evaluation, and those that only it shows."""
