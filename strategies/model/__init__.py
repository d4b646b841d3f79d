"""The layout of a model's arrays."""
