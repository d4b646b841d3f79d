"""Flower's messages and grids, and the SuperLink."""
