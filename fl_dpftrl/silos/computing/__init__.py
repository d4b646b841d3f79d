"""What a silo computes from rows: gradients and predictions, in slots that keep people apart."""
