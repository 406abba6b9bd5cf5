"""Checkpoints to read, stepwell's or another tool's. A reader needs no tool and runs no code."""
