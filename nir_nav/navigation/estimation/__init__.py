"""The stages around a network: front ends, filters, GPS fusion and metrics."""
