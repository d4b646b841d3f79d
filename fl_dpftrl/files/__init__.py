"""Durable writes and locks, which the server and the silos share."""
