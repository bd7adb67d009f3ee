"""Lowers calls to a graph of nodes, differentiates it, and packs it into kernels."""
