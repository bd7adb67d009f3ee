"""Captures a user's function or a compiled graph, and cuts it into regions for the compiler."""
