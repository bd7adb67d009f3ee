"""Each operator has a file here, with its shape rule, reference, planner and lowering."""
