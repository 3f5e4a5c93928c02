"""Reading and validating NIR graphs."""
