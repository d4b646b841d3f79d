"""Whom a round waits for, whom it is sent to, and who is remembered."""
