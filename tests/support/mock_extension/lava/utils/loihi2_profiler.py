"""Lava detects Intel's extension by importing this module."""
