"""Compiling for this processor, once for all processes."""
