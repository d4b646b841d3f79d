"""Silos that do not trust the server. To review the protocol, start with `member`."""
