"""Accumulating a window of micro-batches, and the ranks' agreement on it."""
