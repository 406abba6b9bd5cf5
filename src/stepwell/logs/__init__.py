"""Where a run's metrics go: JSON Lines, TensorBoard and Weights & Biases."""
