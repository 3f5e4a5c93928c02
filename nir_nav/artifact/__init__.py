"""The `.nir` file and its metadata."""
