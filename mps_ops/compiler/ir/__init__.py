"""A few kinds of tensor operation, to which all others are lowered; and their derivatives."""
