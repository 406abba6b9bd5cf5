"""What keeps bad gradients from the weights: the loss scale, the spike limit and the skips."""
