"""This private package parses Metal source, checks it, and rewrites it as C++."""
