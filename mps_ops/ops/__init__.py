"""Private. A file an operator: shape rule, reference, planner and gradient."""
