"""Logistic regression on scikit-learn's digits. It is scored only on its nodes."""
