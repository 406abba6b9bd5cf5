"""Pure functions of the update count. The first update is 0."""
