"""Numba primitives and intrinsics, and the kernels of the training operators."""
