"""Quantization-aware Norse cells and layers."""
