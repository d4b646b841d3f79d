"""A suite of small tasks, on which settings that choose themselves are compared with tuned ones."""
