"""Records the calls that a Python function makes, and the guards under which that record holds."""
