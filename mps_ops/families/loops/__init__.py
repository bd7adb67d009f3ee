"""Loops around a generated program, and plain copies."""
