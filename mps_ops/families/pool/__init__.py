"""Max and average pooling in two dimensions, with their gradients."""
