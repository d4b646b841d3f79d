"""A small convolutional network on scikit-learn's digits, with a central evaluate function."""
