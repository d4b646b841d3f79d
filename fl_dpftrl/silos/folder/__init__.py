"""A silo's own folder: its key, its members, its budget and its open runs."""
