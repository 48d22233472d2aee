"""Rules for what a few real batches and one backward pass show before training."""
