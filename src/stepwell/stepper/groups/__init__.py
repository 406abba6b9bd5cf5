"""Keeping the optimizer's groups in step with the model and the recipe."""
