"""Estimates the registers that our kernels need on an M1 or M2."""
