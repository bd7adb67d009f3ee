"""Cuts a graph into the fewest kernels, and runs them."""
