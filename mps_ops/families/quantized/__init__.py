"""Products with packed weights, and the kernels that pack and unpack them."""
