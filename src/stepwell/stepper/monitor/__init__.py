"""Norms for each parameter, from the sums that a step takes anyway."""
