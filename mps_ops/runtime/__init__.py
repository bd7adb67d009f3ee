"""This private package defines plans, and hands them to the C++ executor."""
