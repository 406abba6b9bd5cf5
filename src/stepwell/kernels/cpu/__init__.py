"""The backend called "numba": vectorised kernels, compiled on first use by Numba's llvmlite."""
