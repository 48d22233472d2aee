"""What the data, its labels and its order do to the loss."""
