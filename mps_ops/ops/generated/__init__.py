"""Launches generated programs: in a loop of their own, or as a product's epilogue."""
