"""A decoder layer's products on a few rows: several weights and a norm in one launch."""
