"""The Numba backend: vectorised kernels, compiled on first use."""
