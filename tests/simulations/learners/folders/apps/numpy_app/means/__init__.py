"""Nodes find the mean of their points. Node i has i + 1 of them, all at (1, i % 2)."""
