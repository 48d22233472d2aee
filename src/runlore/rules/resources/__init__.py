"""Time, memory, and how the run ended."""
