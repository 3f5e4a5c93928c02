"""Targets decide what is computed: number formats, limits and placement."""
