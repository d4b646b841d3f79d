"""Statistics and scores: what to ask, and how to read the noisy answers."""
