"""Runs compiled GPU kernels without a GPU: Triton compiles them, and NumPy executes their PTX.

`make ptx` loads `ptx.plugin` as a pytest plugin. It catches what the compiler does wrong, a
misaligned access, and a barrier that some threads miss. It cannot see races between threads, and
its approximate instructions are exact.
"""
