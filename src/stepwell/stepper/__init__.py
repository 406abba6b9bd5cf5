"""One training step: accumulation, scaling, rates, the update and its report."""
