"""Applies the rules to a run that is still going. Needs no training library."""
