"""Each family of kernels has a folder: its configs, heuristics, planner and self-tests."""
