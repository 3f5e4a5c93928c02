"""The `native` back end: a fused, event-driven Numba kernel. Imports neither torch nor Lava."""
