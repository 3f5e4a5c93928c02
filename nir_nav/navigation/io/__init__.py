"""Recordings and tracks, in memory and in files."""
