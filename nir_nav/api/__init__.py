"""Argument coercion, and one function for each command. `nir_nav` exports them."""
