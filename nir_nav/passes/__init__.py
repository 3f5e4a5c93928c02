"""Target-neutral compiler passes, from a NIR graph to a Program."""
