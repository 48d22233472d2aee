"""Formats results, and computes none. Text from a log is made harmless here, for each medium."""
