"""This private package times kernels on the user's Mac, by running the operators."""
