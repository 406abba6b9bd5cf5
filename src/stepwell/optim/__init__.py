"""The optimizers, and gradient utilities that work alone."""
