"""Exporting Norse modules to NIR, and rebuilding NIR graphs as Norse modules."""
