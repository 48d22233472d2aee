"""Faults of arithmetic, of gradients and of the size of the loss."""
