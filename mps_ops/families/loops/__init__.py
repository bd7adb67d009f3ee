"""This family runs generated programs in loops, and makes plain copies."""
