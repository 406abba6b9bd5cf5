"""Checkpoints: the format, the commit, finding and verifying them, and what to keep."""
