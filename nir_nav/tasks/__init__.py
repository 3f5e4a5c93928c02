"""Tasks define what a network's inputs and outputs mean."""
