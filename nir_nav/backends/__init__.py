"""Back ends execute a Program. Each returns results in model time and model units."""
