"""The ways in which replies become one bounded sum."""
